"""The largest eigenvalues of a loss's Hessian, with their eigenvectors."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import validation
from .._core.dtypes import PyTree, cast_result, get_working_dtype
from .._core.memory import require_memory_per_problem
from .._core.objective import Loss, Objective, build_objective
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import get_layout, has_nan
from .._linalg.eigenvalues import compute_top_eigenpairs
from .._linalg.lanczos import MAX_ITERATIONS, get_tolerance
from .._linalg.thick_restart import get_basis_size
from .hessian import build_hessian_operator, validate_max_iterations


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HessianEigenpairs:
    """What `compute_hessian_eigenpairs` returns.

    Attributes:
        eigenvalues: In descending order. A repeated one appears once for each copy.
        eigenvectors: Orthonormal, as a pytree like the gradient, with a leading axis of `count`.
        residuals: The norm of `H v - eigenvalue * v` for each pair. Some eigenvalue of the Hessian
            is at most that far from the one given.
        product_count: The number of Hessian products used.
    """

    eigenvalues: Array
    eigenvectors: PyTree
    residuals: Array
    product_count: Array


def compute_hessian_eigenpairs(
    loss: Loss,
    params: PyTree,
    *,
    count: int,
    rtol: Any = None,
    max_iterations: int = MAX_ITERATIONS,
) -> HessianEigenpairs:
    """The largest eigenvalues of the Hessian at `params`, by value, and their eigenvectors.

    The memory is about `5 * count + 50` copies of the parameters.

    Args:
        count: How many pairs to find, from 1 to the number of parameters.
        rtol: The residual to reach, relative to each eigenvalue, or to 1% of the spectrum's scale
            if that is more. It defaults to 5e-7 in float64, and 5e-4 in float32.
        max_iterations: The result is NaN if this many Hessian products do not reach `rtol`.

    >>> loss = lambda w: w[0] ** 2 + 3 * w[1] ** 2 + 3 * w[2] ** 2
    >>> print(compute_hessian_eigenpairs(loss, [0.0, 0.0, 0.0], count=2).eigenvalues)
    [6. 6.]
    """
    max_iterations = validate_max_iterations(max_iterations)
    objective, params = build_objective(loss, params, upcast=True)
    size, dtype = optax.tree.size(params), get_working_dtype(params)
    count = validation.validate_count("count", count, minimum=1, maximum=size)
    rtol = get_tolerance(dtype) if rtol is None else rtol
    rtol = validation.validate_range("rtol", rtol, validation.PROBABILITY, dtype)
    validation.validate_shape("rtol", rtol, ())
    row_count = min(2 * get_basis_size(count), size)
    byte_count = row_count * size * dtype.itemsize // _count_shards(params)
    require_memory_per_problem(f"count={count:,}", byte_count, (objective, params))
    return _compute_eigenpairs(objective, params, rtol, count, max_iterations)


@partial(jit_with_auto_axes, static_argnums=(3, 4))
def _compute_eigenpairs(
    objective: Objective, params: PyTree, rtol: Array, count: int, max_iterations: int
) -> HessianEigenpairs:
    operator, vector = build_hessian_operator(objective, params)
    is_valid = ~has_nan((params, rtol))
    # A NaN tolerance is never reached, so the search would use all of `max_iterations`.
    rtol = jnp.where(is_valid, rtol, 1)
    pairs = compute_top_eigenpairs(count, max_iterations, operator, jnp.zeros_like(vector), rtol)
    values, vectors, residuals = (validation.nan_unless(is_valid, x) for x in pairs[:3])
    return HessianEigenpairs(
        cast_result(values, params),
        jax.vmap(get_layout(params).unflatten)(vectors),
        cast_result(residuals, params),
        pairs.product_count,
    )


def _count_shards(params: PyTree) -> int:
    """An upper bound on the number of devices among which the basis is split."""
    if validation.is_traced(params):
        return jax.device_count()
    shardings = (leaf.sharding for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
    return max((sharding.num_devices for sharding in shardings), default=1)
