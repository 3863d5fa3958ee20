import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogloss as jll
from jaxlogloss._core import memory


def save_path(start, rate=1.0):
    return jll.descend(jnp.sum, start, rate, steps=999, save_every=1).path


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")],
)
def test_the_limit_of_a_container_holds(tmp_path, monkeypatch, membership, file):
    (tmp_path / "membership").write_text(membership + "\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("100000000\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    with pytest.raises(ValueError, match=r"keep_params=False\) needs 0.8 GB.*limit is 0.1 GB"):
        jll.sweep(lambda a: (jnp.sum, np.zeros(10**5), a), {"a": np.ones(1000)})


def test_the_limit_of_a_device_holds_and_counts_temporaries(monkeypatch):
    device = types.SimpleNamespace(platform="cpu", memory_stats=lambda: {"bytes_limit": 10**8})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    with pytest.raises(ValueError, match=r"needs 0.2 GB.*limit is 0.1 GB"):
        save_path(np.ones(10**4))  # The path itself takes 80 MB.
    assert save_path(np.ones(10**3)).shape == (1000, 1000)


def test_a_batch_of_paths_is_counted_whole():
    batched = jax.vmap(jax.vmap(lambda rate: save_path(np.ones(1000), rate)))
    with pytest.raises(ValueError, match=r"for each of 1,000 problems.*needs 16,000.0 GB"):
        batched(np.ones((1000, 1000)))
