import subprocess
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogloss as jll
from jaxlogloss._sweep import executor, plan, scheduler

AXES = {"p": np.linspace(0.1, 0.9, 5), "lr": np.geomspace(1, 30, 8)}


def build_problem(p, lr):
    return jll.LogLoss(p), 0.0, lr


def choose_small_plan(*arguments):
    return plan.choose_plan(*arguments)._replace(
        cohort_size=256, batch_size=64, check_batch_size=64
    )


def count_finished(path):
    with np.load(path, allow_pickle=False) as archive:
        return int(archive["is_finished"].sum())


def test_an_interrupted_sweep_resumes_from_its_finished_points(tmp_path, monkeypatch):
    path, run, started = tmp_path / "sweep.npz", scheduler.Scheduler.run, []
    options = {"max_steps": 300, "metrics": jnp.exp, "record_every": 100}
    axes = AXES | {"lr": np.geomspace(1, 30, 200)}
    monkeypatch.setattr(executor, "choose_plan", choose_small_plan)
    monkeypatch.setattr(executor, "choose_devices", lambda *_: jax.local_devices()[:1])
    expected = jll.sweep(build_problem, axes, **options)

    def interrupt_second_cohort(self, grid, indices):
        started.append(np.count_nonzero(indices != scheduler.PADDING))
        if len(started) == 2:
            raise KeyboardInterrupt
        return run(self, grid, indices)

    monkeypatch.setattr(scheduler.Scheduler, "run", interrupt_second_cohort)
    with pytest.raises(KeyboardInterrupt):
        jll.sweep(build_problem, axes, checkpoint=path, **options)
    assert 0 < count_finished(path) == started[0] < 1000

    resumed = jll.sweep(build_problem, axes, checkpoint=path, **options)
    assert started[0] + sum(started[2:]) == 1000 == count_finished(path)
    cohort_count = len(started)
    reloaded = jll.sweep(build_problem, axes, checkpoint=str(path), **options)
    assert len(started) == cohort_count and list(tmp_path.iterdir()) == [path]
    for result in (resumed, reloaded):
        chex.assert_trees_all_equal(result, expected)


KILLED_SWEEP = """
import sys, jax, jaxlogloss as jll
jax.config.update("jax_enable_x64", True)
axes = {"p": [0.75], "lr": [4.0, 24.0, 2.0]}
jll.sweep(lambda p, lr: (jll.LogLoss(p), 0.0, lr), axes, max_steps=2e9, checkpoint=sys.argv[1])
"""


def test_a_killed_sweep_leaves_points_that_another_process_accepts(tmp_path, monkeypatch):
    path, deadline = tmp_path / "sweep.npz", time.monotonic() + 300
    with subprocess.Popen([sys.executable, "-c", KILLED_SWEEP, path]) as process:
        try:
            while not (path.exists() and count_finished(path) == 2):
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.1)
        finally:
            process.kill()
    with np.load(path) as archive:
        np.testing.assert_allclose(archive["params"][[0, 2]], np.log(3), 1e-7)

    def report_remaining(self, grid, indices):
        raise InterruptedError(indices[indices != scheduler.PADDING].tolist())

    monkeypatch.setattr(scheduler.Scheduler, "run", report_remaining)
    with pytest.raises(InterruptedError, match=r"\[1\]"):
        axes = {"p": [0.75], "lr": [4.0, 24.0, 2.0]}
        jll.sweep(build_problem, axes, max_steps=2e9, checkpoint=path)


def test_another_sweeps_file_is_refused_and_left_as_it_is(tmp_path):
    path = tmp_path / "sweep.npz"
    jll.sweep(build_problem, AXES, checkpoint=path)
    content = path.read_bytes()
    for problem, axes, options in [
        (build_problem, AXES | {"lr": AXES["lr"] + 1e-9}, {}),
        (lambda p, lr: (jll.LogLoss(p), 1.0, lr), AXES, {}),
        (lambda p, lr: (jll.LogLoss(p), 0.0, jnp.sqrt(lr)), AXES, {}),
        (build_problem, AXES, {"max_steps": 9999}),
        (build_problem, AXES, {"metrics": jnp.exp}),
        (build_problem, AXES, {"keep_params": False}),
    ]:
        with pytest.raises(ValueError, match="belongs to another grid"):
            jll.sweep(problem, axes, checkpoint=path, **options)
        assert path.read_bytes() == content

    with np.load(path) as archive:
        arrays = dict(archive) | {"checkpoint_format_version": 99}
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match="has format 99"):
        jll.sweep(build_problem, AXES, checkpoint=path)
    for foreign in (b"notes", b"", content[:500]):
        path.write_bytes(foreign)
        with pytest.raises(ValueError, match="not a readable checkpoint"):
            jll.sweep(build_problem, AXES, checkpoint=path)
        assert path.read_bytes() == foreign
    with pytest.raises(ValueError, match="does not exist"):
        jll.sweep(build_problem, AXES, checkpoint=tmp_path / "missing" / "sweep.npz")
