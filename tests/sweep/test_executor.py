"""Cores, devices, processes, and the schedules of each kind of device."""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlogloss as jll
from jaxlogloss import LogLoss, Status
from jaxlogloss._sweep import executor, plan


def build_one_variable(p, lr):
    return LogLoss(p), 0.0, lr


SCRIPT = """
import sys, jax, numpy as np, jaxlogloss as jll
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
{setup}
axes = dict(p=np.linspace(0.1, 0.9, 13), lr=np.linspace(1, 12, 7))
grid = jll.sweep(lambda p, lr: (jll.LogLoss(p), 0.0, lr), axes)
np.savez(sys.argv[1], status=grid.status, steps=grid.steps, params=grid.params)
"""


def assert_equal_to_one_device(output_directory, setups):
    runs = {
        output_directory / f"{i}.npz": subprocess.Popen(
            [sys.executable, "-c", SCRIPT.format(setup=setup), output_directory / f"{i}.npz"]
        )
        for i, setup in enumerate(setups)
    }
    grid = jll.sweep(
        build_one_variable, {"p": np.linspace(0.1, 0.9, 13), "lr": np.linspace(1, 12, 7)}
    )
    try:
        assert [run.wait(timeout=300) for run in runs.values()] == [0] * len(runs)
    finally:
        for run in runs.values():
            run.kill()
    for path in runs:
        with np.load(path) as saved:
            for name, values in saved.items():
                np.testing.assert_allclose(values, getattr(grid, name), 1e-9)


def test_four_devices(tmp_path):
    assert_equal_to_one_device(tmp_path, ['jax.config.update("jax_num_cpu_devices", 4)'])


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = f"cluster_detection_method='deactivate', coordinator_bind_address={address!r}"
    setups = [f"jax.distributed.initialize({address!r}, 2, {rank}, {options})" for rank in (0, 1)]
    assert_equal_to_one_device(tmp_path, setups)


DEADLOCK = """
import jax, jax.numpy as jnp, numpy as np, jaxlogloss as jll
jax.config.update("jax_enable_x64", True)
matrix = np.cov(np.random.default_rng(0).normal(size=(32, 100)))
loss = lambda w: {term} + w @ w
grid = jll.sweep(lambda lr: (loss, np.ones(32), lr), dict(lr=np.linspace(0.05, 0.1, 256)), tol=1e-3)
assert np.all(grid.status == jll.Status.CONVERGED)
"""


@pytest.mark.parametrize(
    "term",
    [
        "jnp.sum(jnp.tanh(matrix @ w) ** 2)",
        "jnp.trace(jnp.linalg.cholesky(matrix + jnp.diag(w**2)))",
    ],
    ids=["saddle check", "Cholesky"],
)
def test_the_workers_do_not_deadlock(term):
    subprocess.run([sys.executable, "-c", DEADLOCK.format(term=term)], check=True, timeout=300)


def estimate_resources(loss, start, monkeypatch):
    def report(platform, estimate, *_):
        raise InterruptedError(estimate)

    monkeypatch.setattr(executor, "choose_plan", report)
    with pytest.raises(InterruptedError) as raised:
        jll.sweep(lambda rate: (loss, start, rate), {"rate": [0.1]})
    return raised.value.args[0]


@pytest.mark.parametrize(
    ("operation", "run_blocks", "batch_blocks"),
    [
        (jnp.tanh, False, False),
        (lambda x: jll.sharpness(lambda w: w @ x @ w, x[0]), False, False),
        (jnp.linalg.inv, False, True),
        (lambda x: jnp.linalg.inv(jnp.stack([x, 2 * x])), True, True),
        (lambda x: jnp.fft.fft2(x).real, True, True),
    ],
)
def test_only_losses_that_could_deadlock_lose_their_batches(
    monkeypatch, operation, run_blocks, batch_blocks
):
    estimate = estimate_resources(lambda x: operation(x).sum(), np.eye(3), monkeypatch)
    small = estimate._replace(step_bytes=8, evaluation_bytes=8)
    batch_size = plan.choose_plan("cpu", small, 10**6, True).batch_size
    assert (estimate.run_blocks_pool, batch_size == 1) == (run_blocks, batch_blocks)
    assert len(plan.choose_devices(estimate, 10**6)) == 1 or not run_blocks


def test_a_large_model_gets_small_batches_even_if_only_the_rate_varies(monkeypatch):
    x = jnp.linspace(0, 1, 10**5)
    estimate = estimate_resources(lambda w: jnp.mean((w - x) ** 2), 0.0, monkeypatch)
    assert plan.choose_plan("cpu", estimate, 1024, True).batch_size * x.nbytes < 2**24


def build_two_variables(p, lr):
    return lambda x: jll.log_loss(x, p).sum() + x[1] ** 2 / 100, np.zeros(2), lr


def build_minibatches(p, lr):
    loss = jll.DatasetLoss(lambda x, y: jnp.mean((x - y) ** 2), np.arange(9.0), batch_size=2)
    return loss, p, optax.sgd(lr / 5)


@pytest.mark.parametrize("problem", [build_one_variable, build_two_variables, build_minibatches])
def test_the_accelerators_schedule_gives_the_same_verdicts(lenient, monkeypatch, problem):
    def run(platform):
        def choose_plan(_, *arguments):
            chosen = plan.choose_plan(platform, *arguments)
            assert (chosen.schedule.unroll > 1) == (platform == "gpu")
            sizes = {"cohort_size": 32, "batch_size": 8, "check_batch_size": 5}
            return chosen._replace(is_cpu=jax.default_backend() == "cpu", **sizes)

        monkeypatch.setattr(executor, "choose_plan", choose_plan)
        axes = {"p": [0.3, 0.45, 0.6], "lr": np.r_[0.001, np.linspace(1, 11, 14)]}
        return jll.sweep(problem, axes, max_steps=500)

    expected, grid = run("cpu"), run("gpu")
    assert len(np.unique(grid.status)) > 1 and np.any(grid.status == Status.MAX_STEPS)
    for name in ("status", "steps", "period", "trend"):
        np.testing.assert_array_equal(getattr(grid, name), getattr(expected, name))
    np.testing.assert_allclose(grid.params, expected.params, 1e-9)
