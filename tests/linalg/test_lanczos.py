from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import draw_rotated_matrix

from jaxlogloss._linalg import lanczos


@partial(jax.jit, static_argnames="max_iterations")
def compute_eigenpair(matrix, start, rtol=0.0, **options):
    matvec = partial(jnp.multiply if matrix.ndim == 1 else jnp.matmul, matrix)
    return lanczos.compute_largest_eigenpair(matvec, start, rtol=rtol, **options)


def assert_largest_eigenpair(matrix, start, rtol):
    pair = jax.tree.map(np.asarray, compute_eigenpair(matrix, start, rtol))
    spectrum = np.linalg.eigvalsh(matrix.astype(float))
    scale, eps = abs(spectrum).max(), float(np.finfo(matrix.dtype).eps)
    margin = max(rtol * abs(pair.value), lanczos.get_tolerance(matrix.dtype) * scale)
    residual = np.linalg.norm(matrix.astype(float) @ pair.vector - float(pair.value) * pair.vector)
    assert pair.is_converged
    assert -100 * eps * scale <= spectrum[-1] - pair.value <= margin
    assert np.linalg.norm(pair.vector) == pytest.approx(1, abs=10 * eps)
    assert pair.residual == pytest.approx(residual, rel=0.05, abs=100 * eps * scale)
    assert residual <= 2 * max(rtol, lanczos.get_tolerance(matrix.dtype)) * scale


@pytest.mark.parametrize("rtol", [0.0, 0.02])
def test_known_spectra(dtype, rng, rtol):
    for spectrum in [
        np.zeros(50),
        np.ones(50),
        np.repeat([-1, 2], 25),
        -np.linspace(1, 2, 50),
        np.r_[-100, np.linspace(0, 1, 49)],
        np.r_[1 + 1e-5 * np.arange(10), np.linspace(0, 0.9, 40)],
        np.geomspace(1e-22, 1e-10, 50),
    ]:
        for matrix in (draw_rotated_matrix(rng, spectrum), np.diag(spectrum)):
            assert_largest_eigenpair(matrix.astype(dtype), rng.normal(size=50).astype(dtype), rtol)


@given(st.lists(st.floats(-1, 1).map(lambda x: round(x, 9)), min_size=50, max_size=50))
def test_any_spectrum(spectrum):
    rng = np.random.default_rng(0)
    assert_largest_eigenpair(draw_rotated_matrix(rng, spectrum), rng.normal(size=50), 0.0)


@pytest.mark.parametrize("size", [1, 3])
def test_fewer_dimensions_than_basis_vectors(rng, size):
    assert_largest_eigenpair(
        draw_rotated_matrix(rng, 1.0 + np.arange(size)), rng.normal(size=size), 0.0
    )


def test_a_start_near_the_second_eigenvector(dtype, rng):
    spectrum = np.r_[1.2, 1, np.linspace(0, 0.9, 9998)].astype(dtype)
    start = (np.eye(1, 10_000, 1)[0] + 1e-4 * rng.normal(size=10_000)).astype(dtype)
    pair = compute_eigenpair(spectrum, start, 0.02, min_weight=1e-4)
    assert pair.value == pytest.approx(1.2, 0.02) and abs(pair.vector[0]) > 0.99


def test_product_count_and_one_copy_of_the_product(rng):
    spectrum, calls = np.linspace(0, 1, 200), []

    def matvec(vector):
        jax.debug.callback(lambda: calls.append(None))
        return spectrum * vector

    run = jax.jit(partial(lanczos.compute_largest_eigenpair, matvec, rtol=0.01))
    start = rng.normal(size=200)
    product_count = int(run(start).product_count)
    jax.effects_barrier()
    assert product_count == len(calls)
    assert str(run.trace(start).jaxpr).count("debug_callback[") == 1


def test_failures_are_reported(rng):
    spectrum, start = np.linspace(0, 1, 200), rng.normal(size=200)
    run = jax.vmap(lambda x: compute_eigenpair(x, start, max_iterations=5))
    pair = run(np.stack([spectrum, spectrum * np.nan, np.ones(200)]))
    assert pair.is_converged.tolist() == [False, False, True]
    assert 0.8 < pair.value[0] < 1 and pair.product_count[0] == 5 and np.isnan(pair.value[1])


def test_steps_after_a_breakdown_append_zero_rows():
    state = lanczos.init_lanczos(jnp.array([0.0, 2.0]), 3)
    for _ in range(3):
        state = lanczos.step_lanczos(state, 5 * state.vector)
        assert not lanczos.can_step(state, 10)
    assert state.matrix.diagonal.tolist() == [5, 0, 0] and not state.matrix.off_diagonal.any()
