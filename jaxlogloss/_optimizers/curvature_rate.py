"""Descent at the rate that the curvature sets, as an Optax transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import validation
from .._core.control_flow import run_if_any
from .._core.dtypes import PyTree, get_epsilon, upcast, use_full_precision
from .._core.objective import Loss
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import max_abs
from .line_search import CurvatureRateState, ValueAndGrad, init_rate_state, search_step
from .output_sharding import shard_like
from .stacking import plan_stacks
from .value_fn import (
    fill_missing,
    select_like,
    select_trainable,
    stage_value_fn,
    validate_bound_loss,
)
from .weight_decay import Penalty, Stacks, fit_penalty

_GRADIENT_RTOL = 0.01  # Above the rounding of bfloat16, and below a change of batch.


def curvature_rate(loss: Loss | None = None) -> optax.GradientTransformationExtraArgs:
    """Gradient descent that takes its rate from measured curvature, and never raises the loss.

    Each update tries the rate, halves it until the loss falls, and measures the next rate from the
    change in the gradient on that same batch. The rate is `state.learning_rate`. Weight decay
    earlier in a chain counts as part of the loss.

    `update` needs `params` and the loss. Pass `value_fn=loss`, with any extra arguments that its
    signature accepts. On full batches, passing `value` as well saves an evaluation, and taking it
    and the gradient from `optax.value_and_grad_from_state` saves another.

    Args:
        loss: The loss, for loops that cannot pass `value_fn`.

    >>> from jaxlogloss import LogLoss
    >>> loss, x = LogLoss(0.3), jnp.array(5.0)
    >>> optimizer = curvature_rate(loss)
    >>> state = optimizer.init(x)
    >>> for _ in range(8):
    ...     updates, state = optimizer.update(jax.grad(loss)(x), state, x)
    ...     x = optax.apply_updates(x, updates)
    >>> print(f"{x:.3f}")
    -0.847
    """
    validate_bound_loss("curvature_rate", loss)

    def init(params: PyTree) -> CurvatureRateState:
        return init_rate_state(select_trainable(params))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extras: Any) -> Any:
        staged, trainable = stage_value_fn("curvature_rate", loss, updates, params, extras)
        direction = jax.tree.map(
            lambda leaf: validation.convert_to_real("updates", leaf),
            select_like(trainable, updates),
        )
        steps, state = _compute_updates(staged, trainable, direction, state, extras.get("value"))
        state = state._replace(grad=shard_like(trainable, state.grad))
        return fill_missing(shard_like(trainable, steps), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


@jit_with_auto_axes
def _compute_updates(
    loss: Loss, params: PyTree, direction: PyTree, state: CurvatureRateState, value: Any
) -> tuple[PyTree, CurvatureRateState]:
    layout = plan_stacks(params, direction, state.grad)

    def evaluate(stacks: Stacks) -> tuple[Array, Stacks]:
        with use_full_precision():
            value, grad = jax.value_and_grad(loss)(layout.unstack(stacks))
        return value, layout.stack(optax.tree.cast_like(grad, state.grad))

    stacked_state = state._replace(grad=layout.stack(state.grad))
    updates, stacked_state = _search_stacks(
        evaluate, layout.stack(params), layout.stack(direction), stacked_state, value
    )
    return layout.unstack(updates), stacked_state._replace(grad=layout.unstack(stacked_state.grad))


def _search_stacks(
    evaluate: ValueAndGrad, params: Stacks, direction: Stacks, state: CurvatureRateState, value: Any
) -> tuple[Stacks, CurvatureRateState]:
    dtype = state.value.dtype
    zeros = optax.tree.zeros_like(upcast(params))
    no_penalty = Penalty(zeros, [jnp.zeros((len(x),) + (1,) * (x.ndim - 1), dtype) for x in zeros])

    def evaluate_start() -> tuple[Array, Stacks, Array, Penalty]:
        value, grad = evaluate(params)
        is_new_batch = (state.learning_rate > 0) & ~_is_close(grad, state.grad)
        penalty = run_if_any(
            ~_is_close(direction, grad),
            lambda: optax.tree.cast(fit_penalty(direction, grad, params), dtype),
            no_penalty,
        )
        return value.astype(dtype), grad, is_new_batch, penalty

    # Unless the caller's value and gradient are those that the last update found, they come from
    # a new batch, or were transformed. The line search needs the true ones.
    if value is None:
        value, grad, is_new_batch, penalty = evaluate_start()
    else:
        value = jnp.reshape(value, ()).astype(dtype)
        is_same_value = abs(value - state.value) <= 64 * get_epsilon(value) * abs(value)
        value, grad, is_new_batch, penalty = run_if_any(
            ~(is_same_value & _is_close(direction, state.grad)),
            evaluate_start,
            (value, optax.tree.cast_like(direction, state.grad), jnp.array(False), no_penalty),
        )

    def add_penalty(sign: int, point: Stacks, value: Array, grad: Stacks) -> tuple[Array, Stacks]:
        penalty_value, penalty_grad = penalty.evaluate(optax.tree.sub(*upcast((point, params))))
        total_grad = optax.tree.add_scale(optax.tree.cast(grad, dtype), sign, penalty_grad)
        return value.astype(dtype) + sign * penalty_value, optax.tree.cast_like(total_grad, grad)

    start = CurvatureRateState(state.learning_rate, *add_penalty(1, params, value, grad))
    updates, end = search_step(
        lambda x: add_penalty(1, x, *evaluate(x)), params, direction, start, is_new_batch
    )
    point = optax.tree.cast_like(optax.tree.add(*upcast((params, updates))), params)
    return updates, CurvatureRateState(end.learning_rate, *add_penalty(-1, point, *end[1:]))


def _is_close(grad: Stacks, expected: Stacks) -> Array:
    difference = max_abs(optax.tree.sub(*upcast((grad, expected))))
    return difference < _GRADIENT_RTOL * max_abs(expected).astype(difference.dtype)
