"""Eigenvalues that can be differentiated in the matrix's data.

An operator is a pytree of that data which, called with no argument, returns the product function.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._core import validation
from .._core.dtypes import use_full_precision
from .._core.tree_math import dot, make_probe_vector, replace_zero
from .conjugate_gradient import Matvec
from .dense import MAX_DENSE_SIZE, build_matrix, decompose_symmetric
from .implicit_diff import implicit_root, push_forward, solve_semidefinite
from .lanczos import MAX_ITERATIONS, compute_largest_eigenpair, estimate_extreme_eigenvalues
from .thick_restart import Eigenpairs, compute_eigenpairs


def extreme_eigenvalues(
    operator: Partial,
    like: Array,
    sides: tuple[int, ...],
    max_iterations: int = MAX_ITERATIONS,
    start: Array | None = None,
) -> Array:
    """The values of `estimate_extreme_eigenvalues`, with NaN for those that did not converge."""
    if like.size == 1:
        with use_full_precision():
            return jnp.tile(operator()(jnp.ones_like(like)), len(sides))
    return _compute_values_and_scale(sides, max_iterations, operator, jnp.zeros_like(like), start)[
        0
    ]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _compute_values_and_scale(
    sides: tuple[int, ...], max_iterations: int, operator: Partial, like: Array, start: Array | None
) -> tuple[Array, Array]:
    with use_full_precision():
        estimate = estimate_extreme_eigenvalues(operator(), like, sides, max_iterations, start)
    return jnp.where(estimate.is_converged, estimate.values, jnp.nan), estimate.scale


@partial(_compute_values_and_scale.defjvp, symbolic_zeros=True)
def _differentiate_values(
    sides: tuple[int, ...], max_iterations: int, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    operator, like, start = primals
    values, scale = _compute_values_and_scale(sides, max_iterations, *primals)
    fixed_operator, fixed_scale, like = jax.lax.stop_gradient((operator, scale, like))

    def compute_tangent(value: Array, side: int) -> Array:
        vector = _compute_eigenvector(fixed_operator(), like, side, max_iterations, start)
        # The first derivative holds the eigenvector fixed, but the second needs its tangent.
        residual = Partial(_compute_residual, operator, side / replace_zero(fixed_scale))
        vector = implicit_root(solve_semidefinite, residual, vector, jnp.isfinite(value))
        return push_forward(lambda operator: dot(vector, operator()(vector)), operator, tangents[0])

    with use_full_precision():
        value_tangents = jnp.stack(list(map(compute_tangent, values, sides)))
    value_tangents = validation.nan_unless(jnp.isfinite(values), value_tangents)
    return (values, scale), (value_tangents, jnp.zeros_like(scale))


def _compute_eigenvector(
    matvec: Matvec, like: Array, side: int, max_iterations: int, start: Array | None
) -> Array:
    if start is None and like.size <= MAX_DENSE_SIZE:
        return decompose_symmetric(side * build_matrix(matvec, like))[1][:, -1]
    return compute_largest_eigenpair(
        lambda vector: side * matvec(vector),
        make_probe_vector(like) if start is None else start,
        max_iterations=max_iterations,
        basis_size=2,
    ).vector


def _compute_residual(operator: Partial, factor: Array, vector: Array) -> Array:
    """Zero at a unit eigenvector, with a positive definite Jacobian if that is an extreme one."""
    product, square = operator()(vector), dot(vector, vector)
    return factor * (dot(vector, product) / square * vector - product) + (square - 1) * vector


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def compute_top_eigenpairs(
    count: int, max_iterations: int, operator: Partial, like: Array, rtol: Array
) -> Eigenpairs:
    """`compute_eigenpairs`, with first derivatives of the values. Other derivatives are NaN."""
    with use_full_precision():
        return compute_eigenpairs(operator(), like, count, rtol, max_iterations)


@partial(compute_top_eigenpairs.defjvp, symbolic_zeros=True)
def _differentiate_eigenpairs(
    count: int, max_iterations: int, primals: Any, tangents: Any
) -> tuple[Eigenpairs, Eigenpairs]:
    pairs = compute_top_eigenpairs(count, max_iterations, *primals)

    def compute_rayleigh_quotients(operator: Partial) -> Array:
        matvec = operator()
        return jax.lax.map(lambda vector: dot(vector, matvec(vector)), pairs.vectors)

    with use_full_precision():
        value_tangents = push_forward(compute_rayleigh_quotients, primals[0], tangents[0])
    unknown = value_tangents * jnp.nan
    vector_tangents = jnp.broadcast_to(unknown[:, None], pairs.vectors.shape)
    count_tangent: Any = np.zeros((), jax.float0)
    return pairs, Eigenpairs(value_tangents, vector_tangents, unknown, count_tangent)
