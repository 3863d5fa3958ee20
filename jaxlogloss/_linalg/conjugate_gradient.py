"""Conjugate gradients for symmetric matrices that may be singular or indefinite.

`jax.scipy.sparse.linalg.cg` divides rounding noise by zero curvature, and does not say whether it
converged. The matrix must have a norm of about 1: see `equilibration`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.control_flow import while_loop
from .._core.tree_math import dot, max_abs, replace_zero

Matvec = Callable[[Array], Array]

_FLAT_CURVATURE = 16  # In epsilons of the matrix's norm. Below it, curvature is rounding noise.


class CGResult(NamedTuple):
    solution: Array  # Of all the iterates, the one with the smallest residual.
    residual: Array
    residual_norm: Array
    matrix_norm: Array  # A lower bound.
    direction: Array  # The last search direction, with a largest entry of 1.
    product: Array  # The matrix times `direction`.
    curvature: Array  # The Rayleigh quotient of `direction`.
    is_blocked: Array  # Whether `curvature` is negative or negligible, which ends the search.
    iteration_count: Array


class _CGState(NamedTuple):
    result: CGResult
    iterate: Array
    residual: Array
    residual_square: Array
    search_direction: Array


def solve_by_conjugate_gradient(
    matvec: Matvec, rhs: Array, epsilon: float, should_stop: Callable[[CGResult], Array]
) -> CGResult:
    """Iterate from zero until `should_stop(result so far)`. The program holds one `matvec`."""
    # Work at unit scale, where squares neither overflow nor underflow.
    rhs_scale = replace_zero(max_abs(rhs))
    # Rounding stretches the n iterations of exact arithmetic, most for ill-conditioned matrices.
    max_iterations = min(20 * rhs.size + 100, 100_000)

    def is_unfinished(state: _CGState) -> Array:
        result = state.result
        can_continue = ~result.is_blocked & (result.iteration_count < max_iterations)
        return can_continue & (state.residual_square > 0) & ~should_stop(result)

    def iterate(state: _CGState) -> _CGState:
        best, length = state.result, max_abs(state.search_direction)
        direction = state.search_direction / length
        product = matvec(direction)
        quadratic_form, square = dot(direction, product), dot(direction, direction)
        matrix_norm = jnp.maximum(best.matrix_norm, jnp.sqrt(dot(product, product) / square))
        curvature = quadratic_form / square
        is_blocked = ~(curvature > _FLAT_CURVATURE * epsilon * jnp.maximum(matrix_norm, 1))

        step = jnp.where(is_blocked, 0, state.residual_square / length / quadratic_form)
        iterate, residual = state.iterate + step * direction, state.residual - step * product
        residual_square = dot(residual, residual)
        residual_norm = jnp.sqrt(residual_square) * rhs_scale
        # The first iterate is kept in any case: its length is a lower bound on the solution's.
        is_best = (residual_norm < best.residual_norm) | (best.iteration_count == 0)
        result = CGResult(
            jnp.where(is_best, iterate * rhs_scale, best.solution),
            jnp.where(is_best, residual * rhs_scale, best.residual),
            jnp.where(is_best, residual_norm, best.residual_norm),
            matrix_norm,
            direction,
            product,
            curvature,
            is_blocked,
            best.iteration_count + 1,
        )
        search_direction = (
            residual + residual_square / state.residual_square * state.search_direction
        )
        return _CGState(result, iterate, residual, residual_square, search_direction)

    zeros, zero, residual = jnp.zeros_like(rhs), jnp.zeros((), rhs.dtype), rhs / rhs_scale
    square = dot(residual, residual)
    rhs_norm, is_blocked = jnp.sqrt(square) * rhs_scale, jnp.array(False)
    start = CGResult(zeros, rhs, rhs_norm, zero, zeros, zeros, zero, is_blocked, jnp.int32(0))
    return while_loop(
        is_unfinished, iterate, _CGState(start, zeros, residual, square, residual)
    ).result
