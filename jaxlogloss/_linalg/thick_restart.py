"""The largest eigenpairs, by thick-restart Lanczos (Wu and Simon, 2000).

One Krylov space holds one copy of a repeated eigenvalue. So each converged search is followed by a
verification: Lanczos from a new random vector, on the complement of the Ritz vectors. If that finds
a missing eigenvalue, the converged pairs are locked and another search starts.

Both phases run in one loop, so the program holds the product once, and once more for the residuals.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.control_flow import while_loop
from .._core.dtypes import get_epsilon
from .._core.tree_math import dot, make_probe_vector, max_abs, norm, normalize, replace_zero
from .conjugate_gradient import Matvec
from .dense import MAX_DENSE_SIZE, build_matrix, decompose_symmetric
from .lanczos import MIN_WEIGHT, LanczosState, get_next_check, init_lanczos, step_lanczos
from .tridiagonal import bound_weight_above

_CHECK_INTERVAL = 3
_MIN_MAGNITUDE = 0.01  # Tolerances treat an eigenvalue as at least this fraction of the scale.
_MAX_PROJECTIONS = 4


class Eigenpairs(NamedTuple):
    values: Array  # Descending. NaN if the search did not converge.
    vectors: Array  # Orthonormal rows.
    residuals: Array
    product_count: Array


class _Deflation(NamedTuple):
    """The Ritz pairs (values, Y) that the last restart kept: A Y = Y values + anchor couplings^T.

    Lanczos runs on `A + correction anchor^T`, which maps the complement of Y to itself.
    """

    values: Array
    couplings: Array
    kept_count: Array
    anchor: Array
    correction: Array
    is_verifying: Array


class _Krylov(NamedTuple):
    lanczos: LanczosState
    basis: Array  # Rows: the kept Ritz vectors, and in a search the Lanczos vectors after them.
    sketch: Array  # A random combination of those rows.
    must_project: Array
    product_count: Array


class _Ritz(NamedTuple):
    values: Array  # Descending, and then padding.
    coefficients: Array  # In the basis, as rows.
    couplings: Array  # Their magnitudes are the residual norms.
    row_count: Array
    threshold: Array  # An eigenvalue above it is missing from the result.
    is_converged: Array  # In a verification: no eigenvalue is missing.
    is_incomplete: Array  # A verification found a missing eigenvalue.


def get_basis_size(count: int) -> int:
    return 2 * count + 20


def compute_eigenpairs(
    matvec: Matvec, like: Array, count: int, rtol: Array, max_iterations: int
) -> Eigenpairs:
    """The `count` largest eigenpairs, each to a residual of about `rtol` times its eigenvalue."""
    if like.size <= max(MAX_DENSE_SIZE, 2 * get_basis_size(count)):
        matrix = build_matrix(matvec, like)
        values, columns = decompose_symmetric(matrix)
        values, vectors = values[::-1][:count], columns.T[::-1][:count]
        residuals = jax.vmap(norm)(vectors @ matrix - values[:, None] * vectors)
        return Eigenpairs(values, vectors, residuals, jnp.int32(like.size))
    values, vectors, product_count = _run_restarts(matvec, like, count, rtol, max_iterations)
    # One Newton-Schulz step removes the overlap that partial reorthogonalization allows.
    vectors = (1.5 * jnp.eye(count, dtype=like.dtype) - 0.5 * vectors @ vectors.T) @ vectors
    residuals = jax.lax.map(lambda x: norm(matvec(x[1]) - x[0] * x[1]), (values, vectors))
    return Eigenpairs(values, vectors, residuals, product_count + count)


def _run_restarts(
    matvec: Matvec, like: Array, count: int, rtol: Array, max_iterations: int
) -> tuple[Array, Array, Array]:
    basis_size, dtype = get_basis_size(count), like.dtype
    max_kept_count = (count + basis_size) // 2
    # Orthogonality is restored only when it is about to limit the accuracy.
    max_overlap = jnp.minimum(get_epsilon(like) ** 0.72, rtol / 10)

    def can_continue(krylov: _Krylov) -> Array:
        return (krylov.product_count < max_iterations) & jnp.isfinite(krylov.lanczos.coupling)

    def run_cycle(carry: tuple[_Krylov, _Deflation, Array]) -> tuple[_Krylov, _Deflation, Array]:
        krylov, deflation, _ = carry
        max_size = jnp.where(
            deflation.is_verifying, max_iterations, basis_size - deflation.kept_count
        )

        def can_extend(krylov: _Krylov, size: Array) -> Array:
            return can_continue(krylov) & (krylov.lanczos.matrix.size < jnp.minimum(size, max_size))

        def extend_and_check(carry: tuple[_Krylov, _Ritz]) -> tuple[_Krylov, _Ritz]:
            lanczos = carry[0].lanczos
            next_check = jnp.where(
                deflation.is_verifying,
                get_next_check(lanczos),
                lanczos.matrix.size + _CHECK_INTERVAL,
            )
            krylov = while_loop(
                lambda krylov: can_extend(krylov, next_check),
                lambda krylov: _extend_basis(matvec, krylov, deflation, max_overlap),
                carry[0],
            )
            return krylov, _compute_ritz_pairs(krylov.lanczos, deflation, count, rtol)

        def is_undecided(carry: tuple[_Krylov, _Ritz]) -> Array:
            return can_extend(carry[0], max_size) & ~carry[1].is_converged & ~carry[1].is_incomplete

        coefficients = jnp.zeros((basis_size, basis_size), dtype)
        undecided = _Ritz(zeros, coefficients, zeros, jnp.int32(0), zeros[0], false, false)
        krylov, ritz = while_loop(is_undecided, extend_and_check, (krylov, undecided))
        is_verified = deflation.is_verifying & ritz.is_converged
        return *_restart(krylov, ritz, count, max_kept_count), is_verified

    zeros, zero_vector, false = jnp.zeros(basis_size, dtype), jnp.zeros_like(like), jnp.array(False)
    lanczos = init_lanczos(make_probe_vector(like), max(max_iterations, basis_size))
    basis = jnp.zeros((basis_size, like.size), dtype)
    krylov, deflation, is_verified = while_loop(
        lambda carry: can_continue(carry[0]) & ~carry[2],
        run_cycle,
        (
            _Krylov(lanczos, basis, zero_vector, false, jnp.int32(0)),
            _Deflation(zeros, zeros, jnp.int32(0), zero_vector, zero_vector, false),
            false,
        ),
    )
    values = jnp.where(is_verified, deflation.values[:count], jnp.nan)
    return values, jnp.where(is_verified, krylov.basis[:count], jnp.nan), krylov.product_count


def _extend_basis(
    matvec: Matvec, krylov: _Krylov, deflation: _Deflation, max_overlap: Array
) -> _Krylov:
    """One Lanczos step, with partial reorthogonalization.

    One dot product with the sketch estimates the new vector's overlap with the whole basis.
    """
    vector, size = krylov.lanczos.vector, krylov.lanczos.matrix.size
    # A verification stores no vectors: it writes to a row that is not in use.
    row_count = deflation.kept_count + jnp.where(deflation.is_verifying, 0, size + 1)
    row = deflation.kept_count + jnp.where(deflation.is_verifying, 0, size)
    basis = jax.lax.dynamic_update_index_in_dim(krylov.basis, vector, row, 0)
    sketch = krylov.sketch + _get_sketch_weights(basis, row_count)[row] * vector

    product = matvec(vector) + dot(deflation.anchor, vector) * deflation.correction
    lanczos = step_lanczos(krylov.lanczos, product)
    has_drifted = (abs(dot(sketch, lanczos.vector)) > max_overlap) | (lanczos.coupling == 0)
    seed = krylov.product_count + 1
    vector, length = _orthogonalize(
        lanczos.vector, basis, row_count, seed, has_drifted | krylov.must_project
    )
    coupling = lanczos.coupling * length
    matrix = lanczos.matrix._replace(
        off_diagonal=lanczos.matrix.off_diagonal.at[size].set(coupling)
    )
    lanczos = LanczosState(vector, lanczos.previous_vector, coupling, matrix)
    # The recurrence has two terms, so two consecutive vectors must be projected.
    return _Krylov(lanczos, basis, sketch, has_drifted & ~krylov.must_project, seed)


def _orthogonalize(
    vector: Array, basis: Array, row_count: Array, seed: Array, is_needed: Array
) -> tuple[Array, Array]:
    """Project a unit vector off the first rows, and return it normalized, with the length left.

    Gram-Schmidt is repeated while it cancels. A zero vector is replaced by a random one.
    """
    is_used = jnp.arange(len(basis), dtype=jnp.int32) < row_count

    def project(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        vector, total_length, remaining = carry
        vector -= jnp.where(is_used, basis @ vector, 0) @ basis
        length = jnp.sqrt(dot(vector, vector))
        random_vector = make_probe_vector(vector, seed) / vector.size  # Short, so projected again.
        vector = jnp.where(length == 0, random_vector, vector / replace_zero(length))
        return vector, total_length * length, jnp.where(length < 0.7, remaining - 1, 0)

    remaining = jnp.where(is_needed, jnp.int32(_MAX_PROJECTIONS), 0)
    initial = vector, jnp.ones((), vector.dtype), remaining
    return while_loop(lambda carry: carry[2] > 0, project, initial)[:2]


def _get_sketch_weights(basis: Array, row_count: Array) -> Array:
    weights = make_probe_vector(basis[:, 0])
    is_used = jnp.arange(len(basis), dtype=jnp.int32) < row_count
    return jnp.where(is_used, weights + jnp.sign(weights) / 2, 0)


def _compute_ritz_pairs(
    lanczos: LanczosState, deflation: _Deflation, count: int, rtol: Array
) -> _Ritz:
    """The Rayleigh-Ritz procedure on the basis, and the current phase's stopping criteria."""
    index = jnp.arange(deflation.values.size, dtype=jnp.int32)
    row_count = deflation.kept_count + jnp.where(deflation.is_verifying, 0, lanczos.matrix.size)
    is_kept, is_used = index < deflation.kept_count, index < row_count

    # The projected matrix is diagonal, then one full row and column, then tridiagonal.
    tridiagonal = jnp.roll(lanczos.matrix.to_dense(index.size), deflation.kept_count, (0, 1))
    arrow = jnp.where((index == deflation.kept_count)[:, None], deflation.couplings[None], 0)
    matrix = jnp.where(jnp.outer(~is_kept, ~is_kept), tridiagonal, arrow + arrow.T)
    matrix += jnp.diag(deflation.values)
    matrix = jnp.where(jnp.outer(is_used, is_used), matrix, 0)
    lower_bound = -2 * replace_zero(abs(matrix).sum(axis=0).max())
    values, columns = decompose_symmetric(matrix + jnp.diag(jnp.where(is_used, 0, lower_bound)))
    values = jnp.where(is_used, values[::-1], 0)
    coefficients = jnp.where(jnp.outer(is_used, is_used), columns.T[::-1], 0)
    couplings = lanczos.coupling * coefficients[:, row_count - 1]

    scale = replace_zero(max_abs(values))
    tolerances = rtol * jnp.maximum(abs(values[:count]), _MIN_MAGNITUDE * scale)
    tolerances = jnp.maximum(tolerances, 32 * get_epsilon(scale) * scale)
    threshold = values[count - 1] + 2 * tolerances[-1]
    weight = bound_weight_above(lanczos.matrix.divide(scale), threshold / scale)
    is_converged = jnp.where(
        deflation.is_verifying,
        weight <= MIN_WEIGHT / lanczos.vector.size**0.5,
        (row_count >= count) & jnp.all(abs(couplings[:count]) <= tolerances),
    )
    is_incomplete = deflation.is_verifying & jnp.isnan(weight)
    return _Ritz(values, coefficients, couplings, row_count, threshold, is_converged, is_incomplete)


def _restart(
    krylov: _Krylov, ritz: _Ritz, count: int, max_kept_count: int
) -> tuple[_Krylov, _Deflation]:
    """Keep the top Ritz vectors, and start the next phase on their complement."""
    index = jnp.arange(ritz.values.size, dtype=jnp.int32)
    # Locking one pair too few makes the next search converge to at least one new pair.
    kept_count = jnp.where(
        ritz.is_incomplete, count - 1, jnp.minimum(ritz.row_count, max_kept_count)
    )
    values = jnp.where(index < kept_count, ritz.values, 0)
    couplings = jnp.where((index < kept_count) & ~ritz.is_incomplete, ritz.couplings, 0)
    kept = ritz.coefficients[:max_kept_count] @ krylov.basis
    basis = jax.lax.dynamic_update_slice_in_dim(krylov.basis, kept, 0, 0)
    weights = jnp.stack([_get_sketch_weights(basis, kept_count), couplings])
    sketch, coupled = weights[:, :max_kept_count] @ kept

    # By Sylvester's law of inertia, an eigenvalue is missing exactly if the Schur complement of
    # the kept pairs has one above the threshold. The unconverged pairs add this term to it.
    is_unconverged = ritz.is_converged & (index >= count) & (index < kept_count)
    terms = couplings * (couplings / (ritz.threshold - values))
    anchor = krylov.lanczos.vector
    correction = jnp.where(is_unconverged, terms, 0).sum() * anchor - coupled

    seed, needs_new_start = -krylov.product_count, ritz.is_converged | ritz.is_incomplete
    start = jnp.where(needs_new_start, normalize(make_probe_vector(anchor, seed)), anchor)
    start, _ = _orthogonalize(start, basis, kept_count, seed - 1, jnp.array(True))
    lanczos = init_lanczos(start, krylov.lanczos.matrix.diagonal.size)
    # A NaN coupling ends every loop.
    lanczos = lanczos._replace(coupling=0 * krylov.lanczos.coupling)
    return (
        _Krylov(lanczos, basis, sketch, jnp.array(False), krylov.product_count),
        _Deflation(values, couplings, kept_count, anchor, correction, ritz.is_converged),
    )
