"""The null space and the smallest nonzero eigenvalue of a positive semidefinite matrix.

An eigenvalue counts as zero if rounding can account for it, or if it is within twice its change
under a perturbation that represents the matrix's uncertainty.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.control_flow import fori_loop
from .._core.dtypes import get_epsilon
from .._core.tree_math import make_probe_vector, max_abs, normalize, replace_zero
from .conjugate_gradient import Matvec
from .dense import build_matrix, decompose_symmetric
from .lanczos import MIN_WEIGHT, LanczosState, init_lanczos, step_lanczos
from .quadrature import compute_quadrature, tridiagonalize

MAX_EXACT_SIZE = 512
_STEP_COUNT = 512
_NORM_STEP_COUNT = 6
_ROUNDING_EPSILONS = 16


class LowerSpectrum(NamedTuple):
    value: Array  # The smallest nonzero eigenvalue, or 0 if there is none.
    vector: Array  # Its unit eigenvector.
    null_vector: Array  # A generic vector of the null space, or 0 if the matrix is nonsingular.


def analyze_lower_spectrum(operator: Callable[[Array], Matvec], points: Array) -> LowerSpectrum:
    """Analyze the matrix `operator(points[0])`. The other rows of `points` are perturbations."""
    if points.shape[1] <= MAX_EXACT_SIZE:
        return _analyze_dense(jax.lax.map(lambda x: build_matrix(operator(x), x), points))
    matvec, start = operator(points[0]), make_probe_vector(points[0])

    def estimate_change(point: Array) -> Array:
        perturbed = operator(point)
        return max_abs(
            tridiagonalize(lambda x: perturbed(x) - matvec(x), start, _NORM_STEP_COUNT)[:2]
        )

    return _analyze_by_lanczos(matvec, start, jax.lax.map(estimate_change, points[1:]).max())


def _analyze_dense(matrices: Array) -> LowerSpectrum:
    """Jacobi scaling tells a badly scaled matrix from a singular one (van der Sluis, 1969)."""
    scale = replace_zero(max_abs(matrices[0]))
    matrix, changes = matrices[0] / scale, (matrices[1:] - matrices[:1]) / scale
    diagonal = jnp.diag(matrix)
    is_nonzero_row = diagonal > 2 * abs(jax.vmap(jnp.diag)(changes)).max(axis=0)
    scaling = jnp.where(is_nonzero_row, diagonal, 1) ** -0.5
    row_factors = jnp.where(is_nonzero_row, scaling, 0)[:, None]
    values, vectors = decompose_symmetric(row_factors * matrix * row_factors.T)
    directions = row_factors * vectors
    uncertainty = abs(jnp.einsum("ik,pij,jk->pk", directions, changes, directions)).max(axis=0)
    is_null = values <= _ROUNDING_EPSILONS * get_epsilon(values) * values[-1] + 2 * uncertainty

    # The pseudo-inverse's largest eigenvalue gives the smallest one to high relative accuracy.
    null_basis = jnp.where(is_null[None], scaling[:, None] * vectors, 0)
    null_basis = jax.vmap(normalize, 1, 1)(null_basis)
    _, gram_vectors = decompose_symmetric(null_basis @ null_basis.T)
    is_in_null_space = jnp.arange(values.size)[::-1] < is_null.sum()
    null_basis = jnp.where(is_in_null_space[None], gram_vectors, 0)
    factor = directions * jnp.where(is_null, jnp.inf, values)[None] ** -0.5
    factor -= null_basis @ (null_basis.T @ factor)
    inverse_values, inverse_vectors = decompose_symmetric(factor @ factor.T)
    return LowerSpectrum(
        jnp.where(is_null.all(), 0, scale / inverse_values[-1]),
        inverse_vectors[:, -1],
        null_basis @ (null_basis.T @ make_probe_vector(values)),
    )


def _analyze_by_lanczos(matvec: Matvec, start: Array, uncertainty: Array) -> LowerSpectrum:
    """The first pass finds the quadrature nodes, and the second assembles their vectors."""

    def run_pass(_: Array, carry: tuple[Array, LowerSpectrum]) -> tuple[Array, LowerSpectrum]:
        coefficients = carry[0]

        def step(index: Array, carry: tuple[LanczosState, Array]) -> tuple[LanczosState, Array]:
            state, sums = carry
            sums += jnp.outer(coefficients[:, index], state.vector)
            return step_lanczos(state, matvec(state.vector)), sums

        initial = init_lanczos(start, _STEP_COUNT), jnp.zeros((2, start.size), start.dtype)
        state, (vector, null_vector) = fori_loop(_STEP_COUNT, step, initial)
        nodes, columns = compute_quadrature(state.matrix)
        # The rounding error of a node grows with the number of steps.
        noise = 4 * _ROUNDING_EPSILONS * get_epsilon(nodes) * nodes[-1]
        is_null = nodes <= noise + 2 * uncertainty
        # A copy of a node that is still converging has no weight.
        has_weight = abs(columns[0]) > (MIN_WEIGHT / start.size) ** 0.5
        value = jnp.where(has_weight & ~is_null, nodes, jnp.inf).min()
        is_selected = jnp.stack([(abs(nodes - value) <= noise) & ~is_null, is_null])
        coefficients = jnp.where(is_selected, columns[:1], 0) @ columns.T
        value = jnp.where(jnp.isinf(value), 0, value)
        return coefficients, LowerSpectrum(value, normalize(vector), null_vector)

    coefficients = jnp.zeros((2, _STEP_COUNT), start.dtype)
    return fori_loop(2, run_pass, (coefficients, LowerSpectrum(uncertainty, start, start)))[1]
