"""A backtracking line search whose initial rate is the short Barzilai-Borwein step, s.y / y.y."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core.control_flow import while_loop
from .._core.dtypes import PyTree, get_epsilon, get_working_dtype, upcast
from .._core.tree_math import divide, dot, max_abs, norm, replace_zero
from .constant_rate import compute_descent_updates

ValueAndGrad = Callable[[PyTree], tuple[Array, PyTree]]

_MAX_GROWTH = 10
_MAX_TRIALS = 64
_ARMIJO_FACTOR = 0.25
_CURVATURE_DECAY = 0.95  # The weight of earlier minibatches in the average curvature.


class CurvatureRateState(NamedTuple):
    """The state of `curvature_rate`.

    Attributes:
        learning_rate: The rate that the next step will try first. Zero before the first step.
        value: The loss after the last update, for `optax.value_and_grad_from_state`.
        grad: The gradient there, for the same use, and to detect a change of batch.
    """

    learning_rate: Array
    value: Array
    grad: PyTree


class _Trial(NamedTuple):
    step_length: Array
    # Carried, not recomputed: a fused multiply-add would evaluate a point that differs from the
    # result of the caller's separate addition.
    updates: PyTree
    growth: Array  # The measured rate over the rate that was tried.
    value: Array
    grad: PyTree
    is_accepted: Array
    has_moved: Array
    trial_count: Array


def init_rate_state(params: PyTree) -> CurvatureRateState:
    zero = jnp.zeros((), get_working_dtype(params))
    return CurvatureRateState(zero, zero + jnp.inf, optax.tree.zeros_like(params))


def search_step(
    evaluate: ValueAndGrad,
    params: PyTree,
    direction: PyTree,
    state: CurvatureRateState,
    is_new_batch: Array | bool = False,
) -> tuple[PyTree, CurvatureRateState]:
    """Step along `direction`, halving the rate until the loss falls, and measure the next rate.

    The updates have the dtypes of `direction`, and the sign that lowers the loss.

    Args:
        evaluate: The loss and its gradient.
        state: The rate to try, with the loss and its gradient at `params`.
        is_new_batch: Whether the loss has changed since the last step.
    """
    dtype = state.learning_rate.dtype
    limits = jnp.finfo(dtype)
    unit_vector, slope, length = _orient_direction(direction, state.grad, dtype)
    max_component, max_parameter = max_abs(unit_vector), max_abs(params)
    parameter_scale = jnp.maximum(1, max_parameter)

    # One minibatch's loss may still fall far beyond a safe step, so it must pass Armijo's test.
    required_slope = jnp.where(is_new_batch, _ARMIJO_FACTOR * slope, 0)

    def compute_updates(step_length: Array) -> PyTree:
        return optax.tree.cast_like(compute_descent_updates(unit_vector, step_length), direction)

    def evaluate_trial(trial: _Trial) -> _Trial:
        candidate = jax.tree.map(_apply_update, params, trial.updates)
        value, grad = evaluate(candidate)
        end_slope = dot(upcast(grad), unit_vector)
        grad_change = optax.tree.sub(upcast(state.grad), upcast(grad))
        change_norm = norm(_mask_frozen(grad_change, unit_vector))
        has_moved = max_abs(optax.tree.sub(candidate, params)) > 0
        is_accepted = has_moved & _is_descent(
            initial_value=state.value,
            increase=value.astype(dtype) - state.value + required_slope * trial.step_length,
            slopes=(slope, end_slope),
            relative_step=trial.step_length * max_component / parameter_scale,
            term_scale=change_norm * parameter_scale * (parameter_scale / trial.step_length),
            eps=get_epsilon(value),
        )
        # For a step s along the gradient, which changed by y, the secant rate is s.y / y.y.
        alignment = (slope - end_slope) / change_norm
        growth = alignment * slope / change_norm
        growth = jnp.where((alignment > 0) & (growth < _MAX_GROWTH), growth, _MAX_GROWTH)
        # Halve; after a few failures shrink faster, so that any scale is soon reached.
        exponent = jnp.where(is_accepted, 0, -1 - trial.trial_count // 4)
        step_length = jnp.ldexp(trial.step_length, exponent)
        results = growth, value.astype(dtype), grad, is_accepted, has_moved
        return _Trial(step_length, compute_updates(step_length), *results, trial.trial_count + 1)

    # Search in step lengths, since on a flat tail the rate may be too large for the dtype.
    has_rate = (state.learning_rate > 0) & (state.learning_rate < limits.max)
    first_length = jnp.where(has_rate, state.learning_rate * length, parameter_scale)
    first_length = _clip(first_length, _compute_min_step(params, unit_vector), limits.max)
    can_move = jnp.isfinite(state.value) & (length > 0) & (length < jnp.inf)
    results = parameter_scale, state.value, state.grad, jnp.array(False), can_move
    trial = while_loop(
        lambda trial: trial.has_moved & ~trial.is_accepted & (trial.trial_count < _MAX_TRIALS),
        evaluate_trial,
        _Trial(first_length, compute_updates(first_length), *results, jnp.int32(0)),
    )

    # The curvature of one minibatch is noisy, so it enters an exponential moving average.
    averaged_growth = 1 / (_CURVATURE_DECAY + (1 - _CURVATURE_DECAY) / trial.growth)
    growth = jnp.where(is_new_batch, averaged_growth, trial.growth)
    rate = _clip(trial.step_length * growth / length, limits.tiny, limits.max)
    # Across the last bits of a minimum, the change in the gradient is only rounding.
    is_noise = has_rate & (growth < 2) & (trial.step_length < 16 * limits.eps * max_parameter)
    rate = jnp.where(is_noise, state.learning_rate, rate)
    accepted = trial.updates, CurvatureRateState(rate, trial.value, trial.grad)
    # A gradient that is not finite is passed on, as by any optimizer, and not hidden by a zero.
    rejected = optax.tree.scale(0, direction), state
    return optax.tree.where(trial.is_accepted, accepted, rejected)


def _orient_direction(direction: PyTree, grad: PyTree, dtype: Any) -> tuple[Any, Array, Array]:
    """Return the uphill unit vector, the slope along it, and the step length for a rate of 1."""
    is_gradient = direction is grad
    direction, grad = optax.tree.cast((direction, grad), dtype)
    length = norm(direction)
    unit_vector = divide(direction, replace_zero(length))
    if is_gradient:
        return unit_vector, length, length
    # Earlier transformations of an Optax chain may already have negated the gradient.
    slope = dot(grad, unit_vector)
    unit_vector = divide(direction, jnp.where(slope < 0, -length, replace_zero(length)))
    # The best step is in proportion to the cosine between the direction and the gradient. Left in
    # the rate, one nearly orthogonal direction would shorten every later step.
    cosine = abs(slope) / replace_zero(norm(_mask_frozen(grad, unit_vector)))
    return unit_vector, abs(slope), length * cosine


def _is_descent(
    initial_value: Array,
    increase: Array,
    slopes: tuple[Array, Array],
    relative_step: Array,
    term_scale: Array,
    eps: float,
) -> Array:
    """Whether a step lowered the loss. Where rounding hides the change, the slopes decide.

    A loss such as `loss - best_loss` carries the rounding of terms far larger than itself.
    `term_scale`, curvature times the parameters' squared size, estimates those terms.
    """
    start_slope, end_slope = slopes
    rounding_bound = eps**0.5 * (jnp.abs(initial_value) + term_scale)
    has_fallen = increase < -rounding_bound
    slopes_agree = (increase <= 4 * eps * jnp.abs(initial_value)) & (start_slope + end_slope > 0)
    # So short a step, with a descending slope at both ends, cannot contain a local maximum.
    is_rounding = (increase <= rounding_bound) & (relative_step <= eps**0.25) & (end_slope >= 0)
    return jnp.isfinite(increase + end_slope) & (has_fallen | slopes_agree | is_rounding)


def _compute_min_step(params: PyTree, unit_vector: PyTree) -> Array:
    """A step length that survives rounding, so that a flat tail is not mistaken for a stall."""
    relative_change = _mask_frozen(optax.tree.div(unit_vector, upcast(params)), unit_vector)
    return jax.lax.stop_gradient(get_epsilon(params) / max_abs(relative_change))


def _apply_update(param: Array, update: Array) -> Array:
    """`optax.apply_updates`, with the promotion that strict mode would refuse."""
    if param.dtype == update.dtype:
        return param + update
    return jnp.add(*upcast((param, update))).astype(param.dtype)


def _mask_frozen(tree: PyTree, unit_vector: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, weight: jnp.where(weight == 0, 0, leaf), tree, unit_vector)


def _clip(value: Array, low: Any, high: Any) -> Array:
    # The derivative of `jnp.clip` is NaN if that of a clipped value is infinite.
    return jnp.where(value < low, low, jnp.where(value > high, high, value))
