"""Eager calls see current values, compile once, and keep nothing alive."""

import gc
import logging
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jaxlogloss as jll

SETTINGS = types.SimpleNamespace(center=1.0)
CALLS = {
    "descend": lambda loss: jll.descend(loss, 0.0, 0.5, steps=1).params,
    "solve": lambda loss: jll.solve(loss, 0.0, 0.5).params,
    "sweep": lambda loss: jll.sweep(lambda a: (loss, 0.0, a), {"a": [0.5]}).params[0],
}


class Target:
    def __init__(self):
        self.center = np.ones(())

    def loss(self, x):
        return (x - self.center) ** 2


def read_global(scale, x):
    return scale * (x - SETTINGS.center) ** 2


@pytest.fixture
def count_compilations(caplog):
    with jax.log_compiles(True), caplog.at_level(logging.WARNING, "jax"):
        yield lambda: sum("Compiling" in record.getMessage() for record in caplog.records)


@pytest.mark.parametrize("name", CALLS)
def test_a_changed_value_is_seen_without_compiling(name, monkeypatch, count_compilations):
    target, center, counts = Target(), 1.0, []
    losses = [lambda x: (x - center) ** 2, target.loss, Partial(read_global, 1.0)]
    for center in (1.5, 5.0):
        target.center[...] = center
        monkeypatch.setattr(SETTINGS, "center", center)
        assert [CALLS[name](loss) for loss in losses] == [center] * 3
        counts.append(count_compilations())
    assert counts[0] == counts[1]


def test_a_new_optimizer_does_not_recompile(lenient, count_compilations):
    counts = []
    for rate in (0.03, 0.02):
        result = jll.descend(lambda x: 7 * x, 0.0, optimizer=optax.adam(rate), steps=3)
        assert result.params == pytest.approx(-3 * rate)
        counts.append(count_compilations())
    assert counts[0] == counts[1] > 0


def test_a_value_that_only_a_derivative_rule_reads_is_seen():
    for limit in (0.25, 0.5):

        @jax.custom_vjp
        def clip_gradient(x):
            return x

        clip_gradient.defvjp(lambda x: (x, None), lambda _, g, c=limit: (jnp.clip(g, -c, c),))
        assert jll.descend(lambda x: 9 * clip_gradient(x), 0.0, 1.0, steps=1).params == -limit


def test_a_sweep_follows_the_precision_setting():
    def build_problem(p):
        return jll.LogLoss(p), 0.0, 4.0

    for has_x64, expected in [(False, np.float32), (True, np.float64)]:
        with jax.enable_x64(has_x64):
            assert jll.sweep(build_problem, {"p": [0.3]}).params.dtype == expected


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("wrap", [lambda loss: loss, Partial], ids=["plain", "Partial"])
def test_captured_data_is_not_kept_alive(name, wrap):
    def call_with_new_data():
        data = np.full(1000, 2.0)
        assert CALLS[name](wrap(lambda x: jnp.mean((x - data) ** 2))) == pytest.approx(2)
        return weakref.ref(data)

    references = [call_with_new_data() for _ in range(3)]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
