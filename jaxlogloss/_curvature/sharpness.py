"""The extreme eigenvalues of a loss's Hessian."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._core.dtypes import PyTree
from .._core.objective import Loss, Objective, build_objective
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import make_probe_vector
from .._linalg.conjugate_gradient import Matvec
from .._linalg.eigenvalues import extreme_eigenvalues
from .._linalg.lanczos import MAX_ITERATIONS
from .hessian import build_hessian_operator, finalize_result, validate_max_iterations


def sharpness(
    loss: Loss, params: PyTree, *, per_leaf: bool = False, max_iterations: int = MAX_ITERATIONS
) -> Any:
    """The largest eigenvalue of the Hessian at `params`: by value, not by magnitude.

    It is accurate to 1e-6 of the spectrum's scale in float64, and 1e-3 in float32. It is
    differentiable.

    Args:
        per_leaf: Whether to return a pytree with each leaf's own sharpness: the largest eigenvalue
            of its diagonal block of the Hessian. Leaves that are not trained become `None`.
        max_iterations: A value is NaN if this many Hessian products do not show its accuracy.

    >>> print(sharpness(lambda w: w[0] ** 2 / 2 - 3 * w[1] ** 2 / 2, [0.0, 0.0]))
    1.0
    """
    if not isinstance(per_leaf, bool | np.bool_):
        raise TypeError(f"per_leaf must be True or False, got a {type(per_leaf).__name__}")
    max_iterations = validate_max_iterations(max_iterations)
    objective, params = build_objective(loss, params, upcast=True)
    if per_leaf:
        return _compute_leaf_sharpness(objective, params, max_iterations)
    return _compute_extremes(objective, params, (1,), max_iterations)[0]


def curvature_range(
    loss: Loss, params: PyTree, *, max_iterations: int = MAX_ITERATIONS
) -> tuple[Array, Array]:
    """The smallest and the largest eigenvalue of the Hessian, each as accurate as `sharpness`.

    Args:
        max_iterations: A value is NaN if this many Hessian products do not show its accuracy.

    >>> print(*curvature_range(lambda w: w[0] ** 2 / 2 - 3 * w[1] ** 2 / 2, [0.0, 0.0]))
    -3.0 1.0
    """
    max_iterations = validate_max_iterations(max_iterations)
    return _compute_extremes(*build_objective(loss, params, upcast=True), (-1, 1), max_iterations)


@partial(jit_with_auto_axes, static_argnums=(2, 3))
def _compute_extremes(
    objective: Objective, params: PyTree, sides: tuple[int, ...], max_iterations: int
) -> tuple[Array, ...]:
    values = extreme_eigenvalues(*build_hessian_operator(objective, params), sides, max_iterations)
    return tuple(finalize_result(values, params))


@partial(jit_with_auto_axes, static_argnums=(2,))
def _compute_leaf_sharpness(objective: Objective, params: PyTree, max_iterations: int) -> PyTree:
    """A loop over masks of the flat vector, so that all leaves share one copy of the product."""
    operator, vector = build_hessian_operator(objective, params)
    leaves, structure = jax.tree.flatten(params)
    offsets = np.cumsum([0, *(leaf.size for leaf in leaves)]).astype(np.uint32)

    def compute_block_sharpness(bounds: tuple[Array, Array]) -> Array:
        index = jnp.arange(vector.size, dtype=jnp.uint32)
        mask = (bounds[0] <= index) & (index < bounds[1])
        block = Partial(_restrict_operator, operator, mask)
        start = jnp.where(mask, make_probe_vector(vector), 0)
        return extreme_eigenvalues(block, vector, (1,), max_iterations, start)[0]

    values = jax.lax.map(compute_block_sharpness, (offsets[:-1], offsets[1:]))
    return jax.tree.unflatten(structure, jnp.unstack(finalize_result(values, params)))


def _restrict_operator(operator: Partial, mask: Array) -> Matvec:
    matvec = operator()
    return lambda vector: jnp.where(mask, matvec(jnp.where(mask, vector, 0)), 0)
