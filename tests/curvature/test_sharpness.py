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

SPECTRA = {
    "one": [2.5],
    "indefinite": [1, -3],
    "identity": np.ones(50),
    "zero": np.zeros(50),
    "negative": -np.linspace(1, 2, 50),
    "repeated": np.repeat([-1, 2], 25),
    "rank one": np.r_[np.zeros(49), 3],
    "clustered": np.r_[1 + 1e-5 * np.arange(10), np.linspace(0, 0.9, 40)],
    "graded": np.geomspace(1e-12, 1, 50),
}


def assert_extremes(extremes, spectrum, dtype):
    tolerance = (1e-3 if dtype is np.float32 else 1e-6) * np.max(np.abs(spectrum))
    np.testing.assert_allclose(extremes, (np.min(spectrum), np.max(spectrum)), 0, tolerance)


@pytest.mark.parametrize("name", SPECTRA)
def test_known_spectra_at_every_scale(dtype, rng, name):
    for scale in (1e-30, 1, 1e30) if dtype is np.float32 else (1e-200, 1, 1e200):
        spectrum = np.multiply(SPECTRA[name], scale)
        zero = np.zeros(len(spectrum), dtype)
        for matrix in (draw_rotated_matrix(rng, spectrum), np.diag(spectrum)):
            loss = Partial(evaluate_quadratic, matrix.astype(dtype), zero)
            assert_extremes(jll.curvature_range(loss, zero), spectrum, dtype)


@given(st.lists(st.floats(-1, 1).map(lambda x: round(x, 9)), min_size=50, max_size=50))
def test_any_spectrum(spectrum):
    loss = Partial(
        evaluate_quadratic, draw_rotated_matrix(np.random.default_rng(0), spectrum), np.zeros(50)
    )
    assert_extremes(jll.curvature_range(loss, np.zeros(50)), spectrum, np.float64)


@pytest.mark.parametrize(
    "spectrum",
    [np.r_[np.ones(99_999), 1.00001], np.linspace(0, 1, 20_000)],
    ids=["hidden", "gapless"],
)
def test_large_spectra_that_defeat_a_residual_test(dtype, spectrum):
    loss = Partial(evaluate_diagonal_quadratic, spectrum.astype(dtype))
    assert_extremes(jll.curvature_range(loss, np.zeros(spectrum.size)), spectrum, dtype)


def test_an_unconverged_estimate_is_nan():
    loss = Partial(evaluate_diagonal_quadratic, np.linspace(0, 1, 1000))
    assert np.isnan(jll.sharpness(loss, np.zeros(1000), max_iterations=20))
    assert np.isnan(jll.sharpness(lambda w: jnp.sum(jnp.sqrt(w)), -np.ones(50)))


def test_a_network_matches_dense_eigenvalues_and_their_derivatives(rng):
    x, y, params = rng.normal(size=(20, 4)), rng.normal(size=(20, 1)), init_network(rng, 4, 10)
    vector, restore = ravel_pytree(params)

    def compute_sharpness(scales):
        scaled = restore(scales[1] * vector)
        return jll.sharpness(lambda w: compute_squared_error(scales[0] * x, y, w), scaled)

    def compute_reference(scales):
        hessian = jax.hessian(lambda v: compute_squared_error(scales[0] * x, y, restore(v)))
        return jnp.linalg.eigvalsh(hessian(scales[1] * vector))[-1]

    def differentiate_twice(f):
        return jax.jit(jax.vmap(lambda s: (f(s), jax.grad(f)(s), jax.hessian(f)(s))))

    points = jnp.array([[1.0, 1.0], [0.5, 2.0]])
    for actual, expected in zip(
        differentiate_twice(compute_sharpness)(points),
        differentiate_twice(compute_reference)(points),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, 1e-6)


def test_the_derivative_at_a_repeated_eigenvalue():
    slope = jax.grad(lambda s: jll.sharpness(lambda w: s**2 * jnp.sum(w**2), np.ones(40)))(3.0)
    assert slope == pytest.approx(12)


def test_ten_million_parameters_take_a_few_vectors_of_memory(float32):
    vector = jax.ShapeDtypeStruct((10**7,), jnp.float32)
    run = jax.jit(lambda c, w: jll.sharpness(lambda w: jnp.sum(c * jnp.cosh(w)), w))
    assert run.lower(vector, vector).compile().memory_analysis().temp_size_in_bytes < 10 * 4e7


def test_each_leaf_has_the_sharpness_of_its_block(dtype, rng):
    sizes = {"a": 40, "b": 1, "c": 0, "d": 3, "e": 20}
    matrix = draw_rotated_matrix(rng, np.linspace(-3, 1, 64))
    matrix[44:, 44:] -= 2 * np.eye(20)  # A negative definite block must not give 0.
    params = {name: np.zeros(size, dtype) for name, size in sizes.items()}

    def loss(params):
        return evaluate_quadratic(matrix.astype(dtype), 0, ravel_pytree(params)[0])

    blocks = [slice(0, 40), slice(40, 41), slice(41, 44), slice(44, 64)]
    a, b, d, e = (np.linalg.eigvalsh(matrix[block, block])[-1] for block in blocks)
    expected = {"a": a, "b": b, "c": 0, "d": d, "e": e}
    actual = jax.tree.map(float, jll.sharpness(loss, params, per_leaf=True))
    assert e < 0 and actual == pytest.approx(expected, abs=1e-3 if dtype is np.float32 else 1e-6)


def test_the_sharpness_of_each_leaf_is_differentiable():
    def compute_total(scale):
        def loss(w):
            return scale**2 * w[0] @ w[0] + scale * w[1] ** 2 + w[0].sum() * w[1]

        return sum(jll.sharpness(loss, (jnp.ones(3), 1.0), per_leaf=True))

    assert jax.grad(compute_total)(3.0) == pytest.approx(14)


@pytest.mark.parametrize("per_leaf", [False, True])
def test_the_program_holds_one_hessian_product(per_leaf):
    matrix, params = np.eye(50), [jnp.ones(10)] * 5

    def loss(params):
        return jnp.sum(jnp.cosh(matrix @ jnp.concatenate(params)))

    program = jax.jit(lambda x: jll.sharpness(loss, x, per_leaf=per_leaf)).lower(params).as_text()
    # One in the forward pass, and two in the product.
    assert program.count("stablehlo.dot_general") == 3
