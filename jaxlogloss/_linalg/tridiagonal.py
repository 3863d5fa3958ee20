"""The largest eigenpair of the symmetric tridiagonal matrix that a Lanczos recurrence builds.

Its size is a traced value, which rules out LAPACK. Each function takes time linear in that size.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.control_flow import fori_loop
from .._core.dtypes import get_epsilon
from .._core.tree_math import normalize

_SHIFT_COUNT = 64
_INVERSE_ITERATIONS = 3


class Tridiagonal(NamedTuple):
    """Entries from index `size` on are padding. `off_diagonal[i]` couples rows i and i + 1."""

    diagonal: Array
    off_diagonal: Array
    size: Array

    def divide(self, divisor: Array) -> "Tridiagonal":
        """The quotient, up to a similarity that keeps `off_diagonal` non-negative."""
        return Tridiagonal(self.diagonal / divisor, self.off_diagonal / abs(divisor), self.size)

    def to_dense(self, size: int) -> Array:
        """The first `size` rows and columns, padding included."""
        band = jnp.diag(self.off_diagonal[: size - 1], 1)
        return jnp.diag(self.diagonal[:size]) + band + band.T


def compute_largest_ritz_value(matrix: Tridiagonal) -> Array:
    """The largest eigenvalue, by multisection, of a matrix whose entries are at most 1."""
    dtype = matrix.diagonal.dtype

    def subdivide(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, width = interval[0], interval[1] / _SHIFT_COUNT
        shifts = lower + width * jnp.arange(1, _SHIFT_COUNT + 1, dtype=dtype)
        is_below, _ = _evaluate_sturm_sequence(matrix, shifts)
        return lower + width * jnp.sum(is_below, dtype=dtype), width

    round_count = math.ceil(math.log(8 / get_epsilon(matrix.diagonal), _SHIFT_COUNT))
    # By Gershgorin's theorem, the eigenvalues lie in [-3, 3].
    lower, width = fori_loop(round_count, subdivide, (jnp.array(-4, dtype), jnp.array(8, dtype)))
    return lower + width


def bound_weight_above(matrix: Tridiagonal, threshold: Any) -> Array:
    """Bound the norm of the start vector's projection on the eigenvalues above `threshold`.

    Its square is at most the Christoffel function 1 / sum(p_k(threshold)^2) of the Lanczos
    polynomials p_k, for a threshold above every Ritz value. Otherwise the result is NaN.
    """
    return _evaluate_sturm_sequence(matrix, threshold)[1] ** -0.5


def compute_ritz_coefficients(matrix: Tridiagonal, largest: Array) -> Array:
    """The unit eigenvector of the `largest` eigenvalue, by inverse iteration.

    Where lost orthogonality has repeated that eigenvalue, starting from the first basis vector
    selects the combination of the copies that does not cancel in the Ritz vector.
    """
    diagonal, off_diagonal, size = matrix
    shift = largest + 8 * get_epsilon(diagonal)

    def solve(_: Array, rhs: Array) -> Array:
        def eliminate(row: Array, carry: Any) -> Any:
            fill, inflow, ratios, solution = carry
            pivot = shift - diagonal[row] - fill
            ratio, entry = off_diagonal[row] / pivot, (rhs[row] + inflow) / pivot
            ratios, solution = ratios.at[row].set(ratio), solution.at[row].set(entry)
            return off_diagonal[row] * ratio, off_diagonal[row] * entry, ratios, solution

        zero, zeros = jnp.zeros_like(shift), jnp.zeros_like(rhs)
        ratios, solution = fori_loop(size, eliminate, (zero, zero, zeros, zeros))[2:]

        def substitute(offset: Array, solution: Array) -> Array:
            row = size - 2 - offset
            return solution.at[row].add(ratios[row] * solution[row + 1])

        return normalize(fori_loop(size - 1, substitute, solution))

    return fori_loop(_INVERSE_ITERATIONS, solve, jnp.zeros_like(diagonal).at[0].set(1))


def _evaluate_sturm_sequence(matrix: Tridiagonal, shifts: Array) -> tuple[Array, Array]:
    """Whether each shift is below an eigenvalue, and the sum of the squared polynomials there."""

    def eliminate(row: Array, carry: Any) -> Any:
        fill, polynomial, square_sum = carry
        coupling = matrix.off_diagonal[row]
        pivot = shifts - matrix.diagonal[row] - fill
        pivot = jnp.where(pivot > 0, pivot, jnp.nan)  # NaN propagates to the last row.
        polynomial *= pivot / coupling
        return coupling**2 / pivot, polynomial, square_sum + polynomial**2

    ones = jnp.ones_like(shifts)
    fill, _, square_sum = fori_loop(matrix.size, eliminate, (0 * ones, ones, ones))
    return jnp.isnan(fill), square_sum
