"""The Lanczos recurrence, and the extreme eigenvalues that it finds in a few vectors of memory.

Lost orthogonality only repeats Ritz values, and leaves the extreme ones accurate (Paige, 1980).

A small residual shows only that some eigenvalue is near. So a result counts as converged once the
start vector provably has almost no weight on any eigenvalue beyond it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.control_flow import fori_loop, while_loop
from .._core.dtypes import get_epsilon
from .._core.tree_math import dot, make_probe_vector, max_abs, norm, normalize, replace_zero
from .conjugate_gradient import Matvec
from .dense import MAX_DENSE_SIZE, build_matrix, decompose_symmetric
from .tridiagonal import (
    Tridiagonal,
    bound_weight_above,
    compute_largest_ritz_value,
    compute_ritz_coefficients,
)

MAX_ITERATIONS = 20_000  # Enough for a spectrum with no gap at all, in float64.
MIN_WEIGHT = 1e-3


class LanczosState(NamedTuple):
    vector: Array  # The next vector to multiply. It has norm 1, or 0 after a breakdown.
    previous_vector: Array
    coupling: Array  # The off-diagonal entry between those two.
    matrix: Tridiagonal  # Its `size` is the number of steps so far.


class ExtremeEigenvalues(NamedTuple):
    values: Array  # One for each requested side. They never lie outside the spectrum.
    is_converged: Array  # For each value.
    scale: Array  # The matrix's norm, or up to three times less.


class Eigenpair(NamedTuple):
    value: Array  # Never above the largest eigenvalue. NaN if a product was not finite.
    vector: Array  # Of norm 1.
    residual: Array  # The norm of `matvec(vector) - value * vector`.
    product_count: Array
    is_converged: Array


def get_tolerance(dtype: Any) -> float:
    """The default accuracy of an eigenvalue, relative to the scale of the spectrum."""
    return 5e-7 if dtype == jnp.float64 else 5e-4


def init_lanczos(start: Array, capacity: int) -> LanczosState:
    """The state before the first of at most `capacity` steps."""
    entries = jnp.zeros(capacity, start.dtype)
    matrix = Tridiagonal(entries, entries, jnp.int32(0))
    return LanczosState(normalize(start), jnp.zeros_like(start), jnp.zeros((), start.dtype), matrix)


def step_lanczos(state: LanczosState, product: Array) -> LanczosState:
    """Take one step, given the `product` of the matrix with `state.vector`.

    Steps after a breakdown append zero rows, which are decoupled from the earlier ones.
    """
    remainder = product - state.coupling * state.previous_vector
    rayleigh_quotient = dot(remainder, state.vector)
    remainder -= rayleigh_quotient * state.vector
    coupling = norm(remainder)
    diagonal, off_diagonal, size = state.matrix
    matrix = Tridiagonal(
        diagonal.at[size].set(rayleigh_quotient), off_diagonal.at[size].set(coupling), size + 1
    )
    return LanczosState(remainder / replace_zero(coupling), state.vector, coupling, matrix)


def can_step(state: LanczosState, max_size: Any) -> Array:
    """False at `max_size` steps, after a NaN, and at a breakdown (an invariant subspace)."""
    size = state.matrix.size
    return (size < max_size) & ((size == 0) | (state.coupling > 0))


def certify_extreme_eigenvalues(
    state: LanczosState, sides: tuple[int, ...], rtol: Any = 0.0, min_weight: Any = MIN_WEIGHT
) -> ExtremeEigenvalues:
    """The extreme Ritz values so far: the smallest for a side of -1, and the largest for +1.

    Args:
        rtol: A converged value is within this fraction of itself from the end of the spectrum, or
            within `get_tolerance(dtype) * scale` if that is more.
        min_weight: An eigenvector can be missed only if its component in the normalized start
            vector is below `min_weight / sqrt(dimension)`. For a random start, that has a
            probability of about `min_weight`.
    """
    scale = max_abs((state.matrix.diagonal, state.matrix.off_diagonal))

    def certify(sign: Array) -> tuple[Array, Array]:
        matrix = state.matrix.divide(sign * replace_zero(scale))
        value = compute_largest_ritz_value(matrix)
        margin = jnp.maximum(rtol * abs(value), get_tolerance(scale.dtype))
        weight = bound_weight_above(matrix, value + margin)
        return sign * value * scale, weight <= min_weight / state.vector.size**0.5

    values, is_converged = jax.vmap(certify)(jnp.array(sides, scale.dtype))
    is_finite = jnp.isfinite(scale)
    return ExtremeEigenvalues(
        jnp.where(is_finite, values, jnp.nan), is_converged & is_finite, scale
    )


def estimate_extreme_eigenvalues(
    matvec: Matvec,
    like: Array,
    sides: tuple[int, ...],
    max_iterations: int = MAX_ITERATIONS,
    start: Array | None = None,
) -> ExtremeEigenvalues:
    """The smallest eigenvalue for a side of -1 and the largest for +1, to the default accuracy.

    A `start` vector restricts the search to the invariant subspace that contains it.
    """
    if start is None and like.size <= MAX_DENSE_SIZE:
        spectrum, _ = decompose_symmetric(build_matrix(matvec, like))
        values = jnp.stack([spectrum[-1 if side > 0 else 0] for side in sides])
        return ExtremeEigenvalues(values, jnp.isfinite(values), max_abs(spectrum))
    start = make_probe_vector(like) if start is None else start
    capacity = _get_capacity(like, max_iterations)

    def extend_and_certify(carry: tuple[LanczosState, Any]) -> tuple[LanczosState, Any]:
        max_size = jnp.minimum(jnp.maximum(get_next_check(carry[0]) + 1, 8), capacity)
        state = while_loop(
            lambda state: can_step(state, max_size),
            lambda state: step_lanczos(state, matvec(state.vector)),
            carry[0],
        )
        return state, certify_extreme_eigenvalues(state, sides)

    return while_loop(
        lambda carry: can_step(carry[0], capacity) & ~carry[1].is_converged.all(),
        extend_and_certify,
        (init_lanczos(start, capacity), _make_unconverged(like, len(sides))),
    )[1]


class _Pass(NamedTuple):
    lanczos: LanczosState
    basis: Array  # The first Lanczos vectors, as rows.
    ritz_vector: Array
    estimate: ExtremeEigenvalues


def compute_largest_eigenpair(
    matvec: Matvec,
    start: Array,
    *,
    rtol: Any = 0.0,
    min_weight: Any = MIN_WEIGHT,
    max_iterations: int = MAX_ITERATIONS,
    basis_size: int = 8,
) -> Eigenpair:
    """The largest eigenvalue and its Ritz vector, by two-pass Lanczos from a nonzero `start`.

    The first pass finds the value. The second regenerates the Lanczos vectors that were not stored,
    until the rest of the Ritz vector is below `rtol`. One loop runs both, so the program holds one
    copy of `matvec`.

    Args:
        rtol, min_weight: As in `certify_extreme_eigenvalues`. Both may be traced.
        max_iterations: The most products in each pass.
        basis_size: How many vectors to store, at least 2. The memory is about five vectors more.
    """
    capacity = max(_get_capacity(start, max_iterations), basis_size)

    def run_pass(index: Array, carry: tuple[_Pass, Array, Array, Eigenpair]) -> Any:
        initial, coefficients, final_size, first_result = carry
        is_first = index == 0

        def step(current: _Pass) -> _Pass:
            lanczos = step_lanczos(current.lanczos, matvec(current.lanczos.vector))
            size = lanczos.matrix.size
            basis = current.basis.at[size].set(lanczos.vector, mode="drop")
            coefficient = coefficients.at[size].get(mode="fill", fill_value=0)
            ritz_vector = current.ritz_vector + coefficient * lanczos.vector
            return _Pass(lanczos, basis, ritz_vector, current.estimate)

        def extend_and_certify(current: _Pass) -> _Pass:
            next_check = jnp.minimum(get_next_check(current.lanczos), final_size)
            max_size = jnp.where(is_first, next_check, final_size)
            current = while_loop(lambda x: can_step(x.lanczos, max_size), step, current)
            estimate = certify_extreme_eigenvalues(current.lanczos, (1,), rtol, min_weight)
            return current._replace(estimate=estimate)

        def is_unfinished(current: _Pass) -> Array:
            return can_step(current.lanczos, final_size) & ~current.estimate.is_converged[0]

        final = while_loop(is_unfinished, extend_and_certify, initial)
        *second_pass, result = _plan_second_pass(final, rtol)
        result = jax.tree.map(lambda *x: jnp.where(is_first, *x), result, first_result)
        return *second_pass, result._replace(vector=final.ritz_vector)

    lanczos, zeros = init_lanczos(start, capacity), jnp.zeros_like(start)
    basis = jnp.zeros((basis_size, start.size), start.dtype).at[0].set(lanczos.vector)
    first_pass = _Pass(lanczos, basis, zeros, _make_unconverged(start, 1))
    result = Eigenpair(lanczos.coupling, zeros, lanczos.coupling, jnp.int32(0), jnp.array(False))
    max_size = jnp.int32(_get_capacity(start, max_iterations))
    *_, result = fori_loop(2, run_pass, (first_pass, lanczos.matrix.diagonal, max_size, result))
    return result._replace(vector=normalize(result.vector))


def _plan_second_pass(first: _Pass, rtol: Any) -> tuple[_Pass, Array, Array, Eigenpair]:
    """Return its initial state, the Ritz coefficients, its final size, and its result."""
    (value,), (is_converged,), scale = first.estimate
    matrix, basis, basis_size = first.lanczos.matrix, first.basis, len(first.basis)
    scale = replace_zero(scale)
    coefficients = compute_ritz_coefficients(matrix.divide(scale), value / scale)

    threshold = jnp.maximum(rtol, get_epsilon(value)) ** 2
    is_needed = jnp.cumsum(coefficients[::-1] ** 2)[::-1] > threshold
    term_count = jnp.clip(jnp.sum(is_needed, dtype=jnp.int32), basis_size, matrix.size)
    # Truncating an eigenvector of a tridiagonal matrix leaves a residual in two rows.
    boundary = jax.lax.dynamic_slice_in_dim(jnp.pad(coefficients, (0, 1)), term_count - 1, 2)
    coefficients = jnp.where(
        jnp.arange(coefficients.size, dtype="i4") < term_count, coefficients, 0
    )
    residual = matrix.off_diagonal[term_count - 1] * norm(boundary) / norm(coefficients)

    resumed = LanczosState(
        basis[-1],
        basis[-2],
        matrix.off_diagonal[basis_size - 2],
        matrix._replace(size=jnp.int32(basis_size - 1)),
    )
    partial_sum = jnp.sum(coefficients[:basis_size, None] * basis, axis=0)
    second = _Pass(resumed, basis, partial_sum, _make_unconverged(partial_sum, 1))
    product_count = matrix.size + jnp.maximum(term_count - basis_size, 0)
    result = Eigenpair(value, partial_sum, residual, product_count, is_converged)
    return second, coefficients, term_count - 1, result


def _get_capacity(like: Array, max_iterations: int) -> int:
    return min(max_iterations, 30 * like.size)


def get_next_check(state: LanczosState) -> Array:
    # A check takes time in proportion to the size, so checks become rarer as it grows.
    return state.matrix.size + 1 + state.matrix.size // 16


def _make_unconverged(like: Array, count: int) -> ExtremeEigenvalues:
    values = jnp.full(count, jnp.nan, like.dtype)
    return ExtremeEigenvalues(values, jnp.zeros(count, bool), jnp.zeros((), like.dtype))
