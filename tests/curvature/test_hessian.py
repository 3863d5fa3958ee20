"""Every function of the Hessian, on each kind of model, loss and transformation."""

import os
import subprocess
import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

import jaxlogloss as jll


def summarize_spectrum(loss, params):
    """The largest eigenvalue in three ways, the sharpest leaf, and the trace with its error."""
    pairs = jll.compute_hessian_eigenpairs(loss, params, count=1)
    density = jll.estimate_hessian_density(loss, params, sample_count=1, step_count=40)
    trace = jll.estimate_hessian_trace(loss, params, sample_count=40)
    blocks = jnp.stack(jax.tree.leaves(jll.sharpness(loss, params, per_leaf=True)))
    largest = jnp.stack(
        [jll.sharpness(loss, params), pairs.eigenvalues[0], density.eigenvalues[-1]]
    )
    return largest, blocks.max(), trace.trace, trace.standard_error


def assert_summary(summary, hessian):
    largest, largest_block, trace, standard_error = map(np.asarray, summary)
    expected = np.linalg.eigvalsh(hessian)[-1]
    np.testing.assert_allclose(largest, expected, 1e-3)
    assert np.diag(hessian).max() / 1.001 <= largest_block <= 1.001 * expected
    assert trace == pytest.approx(np.trace(hessian), rel=1e-4, abs=4 * float(standard_error))


def test_a_whole_module(lenient, rng):
    model, x = eqx.nn.MLP(4, 1, 10, 1, jnp.tanh, key=jax.random.key(0)), rng.normal(size=(20, 4))

    def loss(model):
        return jnp.mean((jax.vmap(model)(x) - 1) ** 2)

    arrays, constants = eqx.partition(model, eqx.is_array)
    vector, restore = ravel_pytree(arrays)
    hessian = jax.jit(jax.hessian(lambda v: loss(eqx.combine(restore(v), constants))))(vector)
    assert_summary(summarize_spectrum(loss, model), hessian)
    eigenvectors = jll.compute_hessian_eigenpairs(loss, model, count=1).eigenvectors
    assert eigenvectors.layers[0].weight.shape == (1, 10, 4) and eigenvectors.activation is None


def test_a_loss_with_a_custom_vjp(lenient):
    def loss(rates):
        path = odeint(lambda y, _, rates: rates * y, jnp.ones(2), jnp.array([0.0, 1.0]), rates)
        return path[-1].sum()

    rates = jnp.array([0.5, -1.0])
    expected = np.exp([-1, 0.5])
    np.testing.assert_allclose(jll.curvature_range(loss, rates), expected, 1e-5)
    assert jll.estimate_hessian_trace(loss, rates).trace == pytest.approx(expected.sum(), 1e-5)


def coupled_loss(curvatures, w):
    return jnp.sum(curvatures * w**2) / 2 + jnp.mean(w) ** 2 * w.size


def build_coupled_hessian(curvatures):
    return np.diag(curvatures) + 2 / curvatures.size


def test_a_batch_with_an_invalid_member(float32, rng):
    curvatures = rng.random((3, 50), np.float32)
    points = np.zeros((3, 50), np.float32)
    points[2, 7] = np.nan
    run = jax.jit(jax.vmap(lambda c, w: summarize_spectrum(Partial(coupled_loss, c), w)))
    summaries = run(curvatures, points)
    for index in range(2):
        assert_summary([x[index] for x in summaries], build_coupled_hessian(curvatures[index]))
    assert all(np.isnan(x[2]).all() for x in summaries)


@pytest.mark.parametrize(
    ("function", "copy_count"),
    [
        (partial(jll.sharpness, per_leaf=True), 10),
        (partial(jll.compute_hessian_eigenpairs, count=2), 5 * 2 + 50),
        (partial(jll.compute_hessian_eigenpairs, count=20), 5 * 20 + 50),
        (jll.estimate_hessian_trace, 5),
        (jll.estimate_hessian_density, 10),
    ],
)
def test_memory_is_the_stated_multiple_of_the_parameters(float32, function, copy_count):
    vector = jax.ShapeDtypeStruct((10**6,), jnp.float32)
    run = jax.jit(lambda c, w: function(Partial(coupled_loss, c), w))
    memory = run.lower(vector, vector).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < copy_count * 4e6


def check_sharded_input():
    mesh, spec = jax.make_mesh((2,), ("shard",)), jax.P("shard")
    curvatures = np.random.default_rng(0).random(128, np.float32)
    with jax.set_mesh(mesh):
        sharded, params = jax.device_put((curvatures, np.zeros(128, np.float32)), spec)
        loss = Partial(coupled_loss, sharded)
        assert_summary(summarize_spectrum(loss, params), build_coupled_hessian(curvatures))
        eigenvectors = jll.compute_hessian_eigenpairs(loss, params, count=1).eigenvectors
        assert eigenvectors.sharding.spec == jax.P(None, "shard")

        @jax.jit
        @jax.shard_map(out_specs=spec)
        def summarize_shard(curvatures):
            summary = summarize_spectrum(Partial(coupled_loss, curvatures), jnp.zeros(64))
            return jax.tree.map(lambda x: x[None], summary)

        summaries = jax.device_get(summarize_shard(sharded))
    for index, part in enumerate(np.split(curvatures, 2)):
        assert_summary([x[index] for x in summaries], build_coupled_hessian(part))


def test_sharded_parameters_and_one_problem_for_each_shard():
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, __file__], env=os.environ | environment, check=True)


if __name__ == "__main__":
    check_sharded_input()
