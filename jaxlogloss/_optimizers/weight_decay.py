"""Recovering the L2 penalty that earlier transformations of a chain added to the gradient.

All arguments are stacks: lists of arrays whose first axis runs over the leaves of the parameters.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from .._core.dtypes import get_epsilon, upcast
from .._core.tree_math import divide, dot, max_abs, replace_zero

Stacks = list[Array]

_MAX_MISFIT = 2e-3  # Relative to the penalty's gradient. It allows for TF32 in the caller's.
_EXACT_FIT = 0.01  # A fitted scale must shrink the misfit by this factor.


class Penalty(NamedTuple):
    """A quadratic in the step from the parameters. It is zero if there is no weight decay."""

    grad: Stacks
    curvatures: Stacks  # One for each leaf.

    def evaluate(self, step: Stacks) -> tuple[Array, Stacks]:
        """Return the value and the gradient."""
        change = optax.tree.mul(self.curvatures, upcast(step))
        value = dot(optax.tree.add_scale(self.grad, 0.5, change), upcast(step))
        return value, optax.tree.add(self.grad, change)


def fit_penalty(direction: Stacks, grad: Stacks, params: Stacks) -> Penalty:
    """Fit `direction = scale * (grad + decay * params)` by least squares, with a decay per leaf.

    If that model does not hold, `direction` is a preconditioned or noisy gradient of the loss
    alone, and the penalty is zero.
    """
    eps = get_epsilon((direction, grad))
    direction, grad, params = upcast((direction, grad, params))
    # Leave out frozen coordinates, and keep the squares within range.
    grad, params = (
        [jnp.where(d == 0, 0, x) for d, x in zip(direction, stacks, strict=True)]
        for stacks in (grad, params)
    )
    grad_size, parameter_size = (
        replace_zero(max_abs(grad + direction)),
        replace_zero(max_abs(params)),
    )
    direction, grad = divide((direction, grad), grad_size)
    params = divide(params, parameter_size)

    scale = _fit_scale(direction, grad, params, eps)
    excess = optax.tree.sub(divide(direction, scale), grad)
    decays = [jnp.maximum(x, 0) for x in _regress_per_leaf(excess, params)]
    fitted = optax.tree.mul(decays, params)
    fitted_norm = _compute_norm(fitted)
    is_decay = (
        _compute_norm(optax.tree.sub(excess, fitted)) < max(_MAX_MISFIT, 8 * eps) * fitted_norm
    )
    # With one parameter, a negated gradient fits too.
    is_decay &= _compute_norm(optax.tree.add(direction, grad)) > 0
    penalty = Penalty(
        optax.tree.scale(grad_size, excess), optax.tree.scale(grad_size / parameter_size, decays)
    )
    return optax.tree.where(is_decay, penalty, optax.tree.zeros_like(penalty))


def _fit_scale(direction: Stacks, grad: Stacks, params: Stacks, eps: float) -> Array:
    """The factor that clipping or a learning rate applied, or 1 if the data do not determine it."""

    def project_out(stacks: Stacks) -> Stacks:
        return optax.tree.sub(stacks, optax.tree.mul(_regress_per_leaf(stacks, params), params))

    def compute_misfit(scale: Array, left: Stacks, right: Stacks) -> Array:
        return _compute_norm(optax.tree.add_scale(left, -scale, right))

    orthogonal = project_out(direction), project_out(grad)
    squared_norm = dot(orthogonal[1], orthogonal[1])
    scale = dot(*orthogonal) / replace_zero(squared_norm)
    # Any scale fits a single equation exactly. Then it must fit the whole direction.
    equation_count = sum(x.size - len(x) for x in params if x.size)
    misfit = compute_misfit(scale, *(orthogonal if equation_count > 1 else (direction, grad)))
    is_exact = misfit < _EXACT_FIT * compute_misfit(jnp.ones_like(scale), *orthogonal)
    return jnp.where(is_exact & (squared_norm > eps * dot(grad, grad)), replace_zero(scale), 1)


def _regress_per_leaf(targets: Stacks, params: Stacks) -> Stacks:
    def regress(target: Array, param: Array) -> Array:
        axes = tuple(range(1, param.ndim))
        squared_norm = jnp.sum(param * param, axes, keepdims=True)
        return jnp.sum(target * param, axes, keepdims=True) / replace_zero(squared_norm)

    return list(map(regress, targets, params))


def _compute_norm(stacks: Stacks) -> Array:
    return jnp.sqrt(dot(stacks, stacks))
