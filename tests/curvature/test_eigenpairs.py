import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from problems import (
    compute_squared_error,
    draw_rotated_matrix,
    evaluate_diagonal_quadratic,
    evaluate_quadratic,
    init_network,
)

import jaxlogloss as jll

SIZE, COUNT = 120, 6
SPECTRA = {
    "zero": np.zeros(SIZE),
    "identity": np.ones(SIZE),
    "two values": np.repeat([-1, 2], SIZE // 2),
    "rank two": np.r_[3, 3, np.zeros(SIZE - 2)],
    "negative": -np.linspace(1, 2, SIZE),
    "repeated": np.r_[5, 5, 5, 4, 4, np.linspace(0, 3.9, SIZE - 5)],
    "clustered": np.r_[1 + 1e-5 * np.arange(10), np.linspace(0, 0.9, SIZE - 10)],
    "graded": np.geomspace(1e-12, 1, SIZE),
    "large negative": np.r_[-100, np.linspace(0, 1, SIZE - 1)],
}


def assert_eigenpairs(matrix, count=COUNT):
    zero = np.zeros(len(matrix), matrix.dtype)
    result = jll.compute_hessian_eigenpairs(
        Partial(evaluate_quadratic, matrix, zero), zero, count=count
    )
    values, vectors = np.asarray(result.eigenvalues, float), np.asarray(result.eigenvectors, float)
    spectrum = np.linalg.eigvalsh(matrix.astype(float))[::-1]
    scale, eps = abs(spectrum).max(), float(np.finfo(matrix.dtype).eps)
    tolerance = (1e-3 if matrix.dtype == np.float32 else 1e-6) * scale
    residuals = np.linalg.norm(vectors @ matrix - values[:, None] * vectors, axis=1)
    assert result.eigenvalues.dtype == matrix.dtype
    np.testing.assert_allclose(values, spectrum[:count], 0, tolerance, equal_nan=False)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(count), 0, 20 * eps)
    np.testing.assert_allclose(result.residuals, residuals, 0, 20 * eps * scale)
    assert residuals.max() <= tolerance


@pytest.mark.parametrize("name", SPECTRA)
def test_known_spectra_at_every_scale(dtype, rng, name):
    for scale in (1e-20, 1, 1e20):
        spectrum = scale * SPECTRA[name]
        for matrix in (draw_rotated_matrix(rng, spectrum), np.diag(spectrum)):
            assert_eigenpairs(matrix.astype(dtype))


@given(
    st.lists(st.sampled_from([0, 0, 1e-9, 1e-6, 1e-4, 1e-2, 0.3]), min_size=8, max_size=8),
    st.integers(0, 100),
)
def test_any_multiplicities(gaps, seed):
    rng = np.random.default_rng(seed)
    top = 1 + np.cumsum(gaps)
    assert_eigenpairs(draw_rotated_matrix(rng, np.r_[top, rng.uniform(-1, 1, SIZE - 8)]))


def test_every_pair_of_a_small_hessian(rng):
    assert_eigenpairs(draw_rotated_matrix(rng, [2, 2, -1]), count=3)


def test_an_eigenvalue_that_a_residual_test_misses():
    loss = Partial(evaluate_diagonal_quadratic, np.r_[np.ones(19_999), 1.00001])
    result = jll.compute_hessian_eigenpairs(loss, np.zeros(20_000), count=2)
    np.testing.assert_allclose(result.eigenvalues, [1.00001, 1], 1e-6)


def test_a_network_and_its_derivatives_under_vmap(rng):
    x, y, params = rng.normal(size=(20, 4)), rng.normal(size=(20, 1)), init_network(rng, 4, 12)
    vector, restore = ravel_pytree(params)

    def compute_pairs(scale):
        pairs = jll.compute_hessian_eigenpairs(
            Partial(compute_squared_error, scale * x, y), params, count=3
        )
        vectors = jax.vmap(lambda tree: ravel_pytree(tree)[0])(pairs.eigenvectors)
        return pairs.eigenvalues.sum(), vectors.T @ vectors

    def compute_reference(scale):
        hessian = jax.hessian(lambda v: compute_squared_error(scale * x, y, restore(v)))(vector)
        values, vectors = jnp.linalg.eigh(hessian)
        return values[-3:].sum(), vectors[:, -3:] @ vectors[:, -3:].T

    actual, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f, has_aux=True)))(jnp.array([1, 0.5, jnp.nan]))
        for f in (compute_pairs, compute_reference)
    )
    for result, reference in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(result[:2], reference[:2], 1e-5, 1e-5)
        assert np.isnan(result[2]).all()


def test_an_unconverged_result_is_nan():
    loss = Partial(evaluate_diagonal_quadratic, np.linspace(0, 1, 1000))
    result = jll.compute_hessian_eigenpairs(loss, np.zeros(1000), count=2, max_iterations=20)
    assert np.isnan(result.eigenvalues).all() and np.isnan(result.residuals).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"count": 0}, ValueError, "count must be from 1 to 3"),
        ({"count": 4}, ValueError, "count must be from 1 to 3"),
        ({"count": 1.5}, TypeError, "count must be a whole number"),
        ({"count": 1, "rtol": 0}, ValueError, "rtol must be strictly between"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jll.compute_hessian_eigenpairs(jnp.sum, np.ones(3), **options)


def test_a_basis_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="count=1,000,000 needs"):
        jll.compute_hessian_eigenpairs(jnp.sum, np.ones(10**6), count=10**6)
