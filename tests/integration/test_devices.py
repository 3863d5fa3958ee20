"""Accelerators, which the CPU can only compile for, and parameters spread over devices."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from problems import train

import jaxlogloss as jll
from jaxlogloss import LogLoss
from jaxlogloss._solver import state
from jaxlogloss._sweep import executor, plan, scheduler

COLUMNS = 40  # Enough for Lanczos, not the dense matrix.


def regression(l2):
    features = np.random.default_rng(0).normal(size=(50, COLUMNS))
    return jll.LogisticRegressionLoss(features, features[:, 0] > 0, l2=l2)


def start():
    return jnp.zeros(COLUMNS)


COMPUTATIONS = {
    "log_loss": jax.grad(lambda p: jll.log_loss(p, p)),
    "derivative": lambda p: jll.derivative(LogLoss.from_logit(p), 4)(p),
    "curvature_bound": lambda p: regression(p).curvature_bound,
    "sharpness": jax.value_and_grad(lambda p: jll.sharpness(regression(p), start())),
    "curvature_range": lambda p: jll.curvature_range(Partial(lambda x: p * x @ x), jnp.ones(3)),
    "learning_rates": lambda p: jll.learning_rates(regression(p), start()).limit,
    "convergence": lambda p: jll.convergence(LogLoss(p), 4.0).rate,
    "predict_steps": lambda p: jll.predict_steps(LogLoss(p), 0.0, 1.0),
    "descend": jax.grad(lambda p: jll.descend(LogLoss(p), 0.0, p, steps=100).params),
    "solve": lambda p: jll.solve(LogLoss(p), 0.0, 4.0).status,
    "solve a model": jax.grad(lambda p: jll.solve(regression(p), start()).params[0]),
    "sweep": lambda p: jll.sweep(lambda a: (LogLoss(p), 0.0, a), {"a": [1.0, 2.0]}).status,
    "lyapunov_exponent": lambda p: jll.lyapunov_exponent(LogLoss(p), 0.0, 4.0, steps=100),
    "logit_shift": jax.grad(lambda p: jll.logit_shift(start(), [p], groups=[0] * COLUMNS)[0]),
    "constant_rate": lambda p: train(jll.constant_rate(p), LogLoss(p), p, 3)[0],
    "curvature_rate": lambda p: train(jll.curvature_rate(), LogLoss(p), p, 3)[0],
    "track_sharpness": lambda p: train(jll.track_sharpness(), regression(p), start(), 3)[1][0],
}


@pytest.fixture(autouse=True)
def use_accelerator_schedule(monkeypatch):
    """The loops' shape follows the data's device, which `jax.export` does not change."""
    monkeypatch.setattr(state, "is_on_accelerator", lambda _: True)


def lower_for_accelerators(function, *arguments):
    for platform in ("cuda", "tpu"):
        text = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
        yield re.sub(r"loc\(.*\)", "", text)


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_lowers_for_accelerators_without_callbacks_or_float64(float32, name):
    for text in lower_for_accelerators(COMPUTATIONS[name], np.float32(0.3)):
        assert not re.search(r"callback|stablehlo\.(send|recv|outfeed)|[<x]f64>", text)


def test_the_lowered_program_is_the_accelerators(float32):
    assert "unroll=13" in str(jax.make_jaxpr(COMPUTATIONS["solve"])(0.3))


@pytest.mark.parametrize("name", ["sharpness", "curvature_bound", "solve a model"])
def test_matrix_products_keep_full_precision(float32, name):
    for text in lower_for_accelerators(COMPUTATIONS[name], np.float32(0.3)):
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products and all("HIGHEST, HIGHEST" in product for product in products)


def test_the_passes_of_a_sweep_lower_for_accelerators(float32, monkeypatch):
    texts = []

    def lower_passes(self, grid, indices):
        cohort = self._init(grid, indices)
        for apply in (self._advance, *self._checks.values()):
            texts.extend(
                lower_for_accelerators(lambda apply=apply: jax.tree.leaves(apply(grid, cohort)))
            )
        raise InterruptedError

    monkeypatch.setattr(executor, "choose_plan", lambda _, *x: plan.choose_plan("gpu", *x))
    monkeypatch.setattr(scheduler.Scheduler, "run", lower_passes)
    with pytest.raises(InterruptedError):
        jll.sweep(lambda a: (jnp.cosh, 1.0, a), {"a": [0.3]})
    assert len(texts) == 6 and not any("callback" in text for text in texts)


def test_steps_unrolled_for_an_accelerator_give_the_same_results(monkeypatch):
    def run(is_accelerator):
        monkeypatch.setattr(state, "is_on_accelerator", lambda _: is_accelerator)
        path = jll.descend(LogLoss(0.3), 9.0, 0.1, steps=200, save_every=3).path
        solution = jll.solve(LogLoss(0.3), 0.0, 10.0)
        program = jax.make_jaxpr(lambda: jll.descend(LogLoss(0.3), 9.0, 0.1, steps=200))()
        assert ("unroll=13" in str(program)) == is_accelerator
        return np.r_[path, solution.params, solution.steps, solution.period]

    np.testing.assert_allclose(run(True), run(False), 1e-12)


SHARDED = """
import jax, jax.numpy as jnp, numpy as np, optax, jaxlogloss as jll
from jax.sharding import AxisType, NamedSharding, PartitionSpec
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

def loss(params):
    return jnp.sum(jnp.cosh(params["w"] - 1)) + jnp.sum(params["b"] ** 2)

def run(optimizer, params):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, value_fn=loss)
        return optax.apply_updates(params, updates), state
    state = optimizer.init(params)
    for _ in range(3):
        params, state = step(params, state)
    return params["w"]

w, b = jnp.arange(16.0).reshape(8, 2) / 8, jnp.ones(3)
tracked = optax.chain(jll.track_sharpness(), optax.sgd(0.1))
for optimizer in (jll.constant_rate(0.1), jll.curvature_rate(), tracked):
    expected = run(optimizer, dict(w=w, b=b))
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("rows",), (kind,))
        rows, whole = (NamedSharding(mesh, PartitionSpec(*x)) for x in (["rows"], []))
        with jax.set_mesh(mesh):
            found = run(optimizer, jax.device_put(dict(w=w, b=b), dict(w=rows, b=whole)))
        assert found.sharding.is_equivalent_to(rows, 2), found.sharding
        np.testing.assert_allclose(found, expected, 1e-5, 1e-6)
"""


def test_sharded_parameters_stay_sharded():
    subprocess.run([sys.executable, "-c", SHARDED], check=True)
