"""Optax transformations that track the sharpness, or the stability ratio, during training."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import validation
from .._core.control_flow import run_if_any
from .._core.dtypes import PyTree, get_working_dtype, use_full_precision
from .._core.objective import Loss
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import flatten, get_layout, make_probe_vector, normalize
from .._linalg.lanczos import compute_largest_eigenpair
from .gain import (
    StagedOptimizer,
    build_stability_operator,
    compute_gains,
    raise_if_refused,
    stage_optimizer,
    validate_optimizer,
)
from .output_sharding import shard_like
from .value_fn import (
    reject_line_search,
    select_trainable,
    stage_value_fn,
    validate_bound_loss,
)

_RTOL = 0.02
_MAX_ITERATIONS = 1000


class TrackSharpnessState(NamedTuple):
    """The state of `track_sharpness`.

    Attributes:
        sharpness: The value at the last refresh: at most 2% below the truth, and never above it.
            It is -inf before the first update.
        residual: The norm of the eigenvector's residual. Some eigenvalue is at most this far away.
        direction: The estimated eigenvector, from which the next refresh starts.
        steps: The number of updates so far.
        credit: Unused. Saved states have this field.
    """

    sharpness: Array
    residual: Array
    direction: PyTree
    steps: Array
    credit: Array


class TrackStabilityState(NamedTuple):
    """The state of `track_stability`.

    Attributes:
        stability_ratio: The value at the last refresh: at most 2% below the truth, and never above
            it. It is -inf before the first update.
        residual: The norm of the eigenvector's residual, in the units of the ratio.
        direction: The estimated eigenvector of the preconditioned Hessian.
        steps: The number of updates so far.
        inner_state: The state of the wrapped optimizer.
    """

    stability_ratio: Array
    residual: Array
    direction: PyTree
    steps: Array
    inner_state: Any


class _Estimate(NamedTuple):
    """The leading fields of both states."""

    value: Array
    residual: Array
    direction: PyTree
    steps: Array


def track_sharpness(
    loss: Loss | None = None, *, every: int = 10
) -> optax.GradientTransformationExtraArgs:
    """Pass updates through, and keep the largest Hessian eigenvalue in `state.sharpness`.

    It chains with any optimizer, and gets the loss in the same ways as `curvature_rate`.

    Args:
        loss: The loss, for loops that cannot pass `value_fn`.
        every: Refresh at the first update, and then after this many.

    >>> tracker = track_sharpness(lambda w: jnp.sum(jnp.array([1.0, 3.0]) * w**2))
    >>> w = jnp.ones(2)
    >>> _, state = tracker.update(w, tracker.init(w), w)
    >>> print(f"{state.sharpness:.3f}")
    6.000
    """
    validate_bound_loss("track_sharpness", loss)
    interval = validation.validate_traceable_count("every", every, minimum=1)

    def init(params: PyTree) -> TrackSharpnessState:
        return TrackSharpnessState(*_init_estimate(params), jnp.zeros((), jnp.float32))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extras: Any) -> Any:
        estimate = _Estimate(*state[:4])
        if _can_skip_refresh(estimate, interval, extras):
            return updates, state._replace(steps=state.steps + 1)
        staged, trainable = stage_value_fn("track_sharpness", loss, updates, params, extras)
        estimate, _ = _advance_estimate(staged, None, trainable, estimate, interval)
        return updates, TrackSharpnessState(*estimate, state.credit)

    return optax.GradientTransformationExtraArgs(init, update)


def track_stability(
    optimizer: optax.GradientTransformation, loss: Loss | None = None, *, every: int = 10
) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` unchanged, and keep its `compute_stability_ratio` in the state.

    `state.stability_ratio` describes the parameters that `update` received, with the optimizer's
    state after that update. It gets the loss in the same ways as `curvature_rate`.

    Args:
        optimizer: An Optax transformation. If it has no stability ratio, the first update raises
            `ValueError`, or under a trace the ratio is NaN.
        loss: The loss, for loops that cannot pass `value_fn`.
        every: Refresh at the first update, and then after this many.

    >>> optimizer = track_stability(optax.sgd(0.1), lambda w: jnp.sum(jnp.array([1.0, 3.0]) * w**2))
    >>> w = jnp.ones(2)
    >>> _, state = optimizer.update(w, optimizer.init(w), w)
    >>> print(f"{state.stability_ratio:.3f}")
    0.300
    """
    inner = validate_optimizer(optimizer)
    validate_bound_loss("track_stability", loss)
    interval = validation.validate_traceable_count("every", every, minimum=1)

    def init(params: PyTree) -> TrackStabilityState:
        return TrackStabilityState(*_init_estimate(params), inner.init(params))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extras: Any) -> Any:
        estimate = _Estimate(*state[:4])
        if _can_skip_refresh(estimate, interval, extras):
            updates, inner_state = inner.update(updates, state.inner_state, params, **extras)
            return updates, state._replace(steps=state.steps + 1, inner_state=inner_state)
        staged, trainable = stage_value_fn("track_stability", loss, updates, params, extras)
        new_updates, inner_state = inner.update(updates, state.inner_state, params, **extras)
        staged_optimizer = stage_optimizer(inner, inner_state, trainable, extras)
        estimate, is_refused = _advance_estimate(
            staged, staged_optimizer, trainable, estimate, interval
        )
        raise_if_refused(is_refused & (state.steps == 0), inner_state)
        return new_updates, TrackStabilityState(*estimate, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _init_estimate(params: PyTree) -> _Estimate:
    trainable = select_trainable(params)
    dtype = get_working_dtype(trainable)
    direction = optax.tree.zeros_like(trainable, dtype)
    return _Estimate(
        jnp.full((), -jnp.inf, dtype), jnp.full((), jnp.inf, dtype), direction, jnp.int32(0)
    )


def _can_skip_refresh(estimate: _Estimate, interval: Any, extras: dict[str, Any]) -> bool:
    """Whether it is known, without tracing the loss, that this update needs no refresh."""
    if extras.get("value_fn") is reject_line_search:
        return True
    is_concrete = not validation.is_traced((estimate.steps, interval))
    return is_concrete and int(estimate.steps) % int(interval) != 0


def _advance_estimate(
    loss: Loss, optimizer: StagedOptimizer | None, params: PyTree, estimate: _Estimate, every: Array
) -> tuple[_Estimate, Array]:
    """Return the next estimate, and whether the optimizer has no stability ratio."""
    estimate, is_refused = _refresh_if_due(loss, optimizer, params, estimate, every)
    return estimate._replace(direction=shard_like(params, estimate.direction)), is_refused


@jit_with_auto_axes
def _refresh_if_due(
    loss: Loss, optimizer: StagedOptimizer | None, params: PyTree, estimate: _Estimate, every: Array
) -> tuple[_Estimate, Array]:
    # Or the loops below would prevent reverse-mode differentiation of the training step.
    loss, optimizer, params, estimate = jax.lax.stop_gradient((loss, optimizer, params, estimate))

    def refresh() -> tuple[_Estimate, Array]:
        with use_full_precision():
            gains = None if optimizer is None else compute_gains(optimizer, params)
            refreshed = _refresh_estimate(build_stability_operator(loss, params, gains), estimate)
        return refreshed, jnp.array(False) if gains is None else gains.is_refused

    is_due = estimate.steps % every == 0
    estimate, is_refused = run_if_any(is_due, refresh, (estimate, jnp.array(False)))
    value = validation.nan_unless(every > 0, estimate.value)
    return estimate._replace(value=value, steps=estimate.steps + 1), is_refused


def _refresh_estimate(multiply: Callable[[Array], Array], estimate: _Estimate) -> _Estimate:
    # The last eigenvector has no weight on an eigenvalue that has overtaken it, so the start also
    # needs a random vector. Its sign is chosen so that the two do not cancel.
    previous = flatten(estimate.direction)
    previous = jnp.where(jnp.isfinite(previous), previous, 0)
    noise = normalize(make_probe_vector(previous, estimate.steps))
    start = previous + jnp.where(jnp.sum(previous * noise) < 0, -noise, noise)
    pair = compute_largest_eigenpair(multiply, start, rtol=_RTOL, max_iterations=_MAX_ITERATIONS)
    value, residual = validation.nan_unless(
        pair.is_converged, jnp.stack([pair.value, pair.residual])
    )
    direction = get_layout(estimate.direction).unflatten(pair.vector)
    dtype = estimate.value.dtype
    return _Estimate(value.astype(dtype), residual.astype(dtype), direction, estimate.steps)
