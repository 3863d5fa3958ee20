import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from problems import compute_squared_error, draw_rotated_matrix, evaluate_quadratic, init_network

import jaxlogloss as jll


def test_estimates_are_unbiased_and_their_standard_errors_are_calibrated(dtype, rng):
    matrix = draw_rotated_matrix(rng, np.geomspace(1e-3, 10, 60) - 0.5)
    params = np.zeros(45, dtype), np.zeros((5, 3), dtype)

    def loss(params):
        return evaluate_quadratic(matrix.astype(dtype), 0, ravel_pytree(params)[0])

    run = jax.vmap(lambda key: jll.estimate_hessian_trace(loss, params, key=key, sample_count=20))
    result = jax.tree.map(np.asarray, run(jax.random.split(jax.random.key(0), 1000)))
    np.testing.assert_allclose(sum(result.per_leaf), result.trace, 1e-5)
    for estimates, errors, expected in zip(
        (result.trace, *result.per_leaf),
        (result.standard_error, *result.per_leaf_standard_error),
        (matrix.trace(), matrix[:45, :45].trace(), matrix[45:, 45:].trace()),
        strict=True,
    ):
        assert abs(estimates.mean() - expected) < 4 * estimates.std() / 1000**0.5
        assert np.mean(errors**2) ** 0.5 == pytest.approx(estimates.std(), 0.1)
    # Hutchinson's variance is twice the sum of the squared off-diagonal entries.
    variance = 2 * (np.sum(matrix**2) - np.sum(matrix.diagonal() ** 2)) / 20
    assert result.trace.var() == pytest.approx(variance, 0.15)


def test_a_small_trace_is_exact_and_differentiable(rng):
    x, y, params = rng.normal(size=(20, 4)), rng.normal(size=(20, 1)), init_network(rng, 4, 10)
    vector, restore = ravel_pytree(params)

    def estimate_trace(vector):
        result = jll.estimate_hessian_trace(Partial(compute_squared_error, x, y), restore(vector))
        return result.trace, result.standard_error

    def compute_reference(vector):
        return jnp.trace(
            jax.hessian(lambda v: compute_squared_error(x, y, restore(v)))(vector)
        ), 0.0

    actual, expected = (
        jax.jit(jax.value_and_grad(f, has_aux=True))(vector)
        for f in (estimate_trace, compute_reference)
    )
    jax.tree.map(np.testing.assert_allclose, actual, expected)


def test_keys(rng):
    loss, zero = (
        Partial(evaluate_quadratic, draw_rotated_matrix(rng, np.arange(30.0)), 0.0),
        np.zeros(30),
    )

    def estimate_trace(key):
        return jll.estimate_hessian_trace(loss, zero, key=key, sample_count=4).trace

    assert estimate_trace(None) == estimate_trace(None)
    assert estimate_trace(jax.random.key(1)) == estimate_trace(jax.random.PRNGKey(1))
    assert estimate_trace(jax.random.key(1)) != estimate_trace(jax.random.key(2))
    with pytest.raises(TypeError, match="key must be a PRNG key"):
        estimate_trace(0)
    with pytest.raises(ValueError, match="key must be a single"):
        estimate_trace(jax.random.split(jax.random.key(0)))
    with pytest.raises(ValueError, match="sample_count must be from 2"):
        jll.estimate_hessian_trace(loss, zero, sample_count=1)
