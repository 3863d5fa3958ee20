"""The minimum check for one variable, where two slopes bracket a minimiser."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core.dtypes import PyTree, upcast
from .._core.objective import Loss, enable_forward_mode
from .minimum import MinimumEvidence, compute_search_radius


def compute_derivatives(loss: Loss, params: PyTree) -> tuple[Array, Array]:
    """The slope and the curvature, for a pytree that holds one number."""
    gradient = jax.grad(enable_forward_mode(loss, params))
    slope, curvature = jax.jvp(gradient, (params,), (optax.tree.ones_like(params),))
    return _get_number(slope), _get_number(curvature)


def compute_newton_step(loss: Loss, params: PyTree) -> Array:
    """It is infinite unless it leads to a minimum."""
    slope, curvature = compute_derivatives(loss, params)
    return jnp.where(curvature > 0, slope / curvature, jnp.where(slope == 0, slope, jnp.inf))


def check_scalar_minimum(loss: Loss, params: PyTree, tol: Array, epsilon: float) -> MinimumEvidence:
    """`is_flat` means that a slope is exactly zero, which only `check_minimum` can explain."""
    x, step = _get_number(params), compute_newton_step(loss, params)
    radius = compute_search_radius(x, tol, epsilon)

    def compute_slope(x: Array) -> Array:
        return _get_number(jax.grad(loss)(optax.tree.full_like(params, x)))

    right, left = compute_slope(x + radius), compute_slope(x - radius)
    is_minimum = (right > 0) & (left < 0)
    is_flat = (right >= 0) & (left <= 0) & ~is_minimum
    is_saddle = (step == 0) & ((right < 0) | (left > 0))
    step = jnp.where(is_minimum, jnp.clip(step, -radius, radius), step)
    distance = jnp.where(is_flat & (step == 0), jnp.inf, jnp.abs(step))
    no, condition = jnp.array(False), jnp.ones_like(distance)
    return MinimumEvidence(step, distance, is_minimum, is_saddle, is_flat, no, condition)


def _get_number(tree: PyTree) -> Array:
    return next(leaf for leaf in jax.tree.leaves(upcast(tree)) if leaf.size).reshape(())
