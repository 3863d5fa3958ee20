"""The step rule, `x - rate * grad`, under every driver and as an Optax transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import validation
from .._core.dtypes import PyTree, get_working_dtype


def constant_rate(learning_rate: PyTree) -> optax.GradientTransformationExtraArgs:
    """The step of `descend` as an Optax transformation: updates of `-learning_rate * grads`.

    It equals `optax.sgd` in single and double precision, real or complex. Narrower updates keep
    their dtype, and the rate is not rounded to it first.

    Args:
        learning_rate: A non-negative number, or a pytree prefix of the parameters.

    >>> optimizer = constant_rate(4.0)
    >>> updates, _ = optimizer.update(jnp.array(0.25), optimizer.init(jnp.array(0.0)))
    >>> print(updates)
    -1.0
    """
    if callable(learning_rate) and jax.tree_util.all_leaves([learning_rate]):
        raise TypeError(
            f"learning_rate must be a number, got {validation.format_value(learning_rate)}: for a "
            "schedule, use optax.inject_hyperparams(constant_rate)(schedule)"
        )
    rates = jax.tree.map(_validate_rate, learning_rate, is_leaf=lambda _: learning_rate is None)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extras: Any) -> Any:
        return _compute_validated_updates(updates, rates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def compute_descent_updates(grads: PyTree, learning_rate: PyTree) -> PyTree:
    """`-rate * grad` in each gradient's dtype, for rates in a pytree prefix of `grads`."""

    def scale(rate: Array, grad: Array) -> Array:
        if jnp.iscomplexobj(grad):
            return -rate.astype(grad.dtype) * grad
        # Round once, at the end: in bfloat16 the stable rate 7.99 would become the unstable 8.
        dtype = get_working_dtype(grad)
        return (-rate.astype(dtype) * grad.astype(dtype)).astype(grad.dtype)

    return jax.tree.map(
        lambda rate, part: jax.tree.map(lambda grad: scale(rate, grad), part), learning_rate, grads
    )


def _validate_rate(rate: Any) -> Any:
    # A schedule may pass through 0, but a positive float must not underflow to it.
    is_positive = isinstance(rate, float) and rate > 0
    allowed = validation.POSITIVE if is_positive else validation.NON_NEGATIVE
    return validation.validate_range("learning_rate", rate, allowed, float)


@jax.jit
def _compute_validated_updates(grads: PyTree, rates: PyTree) -> PyTree:
    validation.validate_rate_structure(rates, grads)
    grads = jax.tree.map(
        lambda grad: grad.astype(float) if jnp.issubdtype(grad.dtype, jnp.integer) else grad, grads
    )
    return compute_descent_updates(grads, rates)
