"""Steps at full speed, up to a limit or until a cheap signal asks for a check.

A run that pauses keeps its iterate, so under `vmap` the other runs can go on beside it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core.control_flow import fori_loop, max_over_batch, run_if_any, while_loop
from .._core.dtypes import PyTree, upcast, use_full_precision
from .._core.tree_math import flatten, get_layout, max_abs, select_tree
from .._core.validation import MAX_COUNT
from .._optimizers.adapter import take_step
from .._termination.criteria import CheckTrigger, Signals, get_trigger
from .._termination.cycle import MAX_PERIOD
from .._termination.scalar import compute_derivatives, compute_newton_step
from .._termination.trend import update_loss_ranges
from .state import LoopSchedule, Mode, Problem, RunState, Secant, is_autonomous

CHUNK_SIZE = MAX_PERIOD


class StepChunk(NamedTuple):
    """The loop's carry. It holds only what changes in every step."""

    params: PyTree
    optimizer_state: PyTree
    step_count: Array
    extra: Any = None


class _FullBatchExtra(NamedTuple):
    secant: Secant
    signals: Signals
    loss: Array
    initial_loss: Array
    loss_ranges: Array


def take_steps(problem: Problem, run: RunState) -> tuple[RunState, Signals, Array]:
    """Return the run after a chunk of steps, its signals there, and whether it took part."""
    is_active = run.verdict.is_stepping
    if problem.mode is Mode.STOCHASTIC:
        return _take_stochastic_steps(problem, run, is_active)
    limit = jnp.where(is_active, _get_step_limit(problem, run), run.step_count)
    take = _take_scalar_steps if problem.mode is Mode.SCALAR else _take_full_batch_steps
    with use_full_precision():
        return *take(problem, run, limit), is_active


def _get_step_limit(problem: Problem, run: RunState) -> Array:
    chunk_size: Any = CHUNK_SIZE + (problem.mode is Mode.STOCHASTIC)  # Both are 5 blocks of 13.
    if problem.mode is not Mode.FULL_BATCH:  # These modes do not see the loss in each step.
        chunk_size = jnp.where(jnp.isfinite(run.loss), chunk_size, 0).astype(jnp.int32)
    limit = run.step_count + jnp.minimum(chunk_size, problem.max_steps - run.step_count)
    if problem.mode is not Mode.FULL_BATCH:
        limit = jnp.minimum(limit, problem.trend_window.get_next_sample_step(run.step_count))
    return limit if run.next_record_step is None else jnp.minimum(limit, run.next_record_step)


def _repeat_until_paused(
    schedule: LoopSchedule, advance: Callable[[StepChunk], StepChunk], start: StepChunk
) -> StepChunk:
    def advance_block(carry: tuple[StepChunk, Array]) -> tuple[StepChunk, Array]:
        before = carry[0]
        if schedule.block_size == 1:
            after = advance(before)
        else:
            after = fori_loop(schedule.block_size, lambda _, x: advance(x), before, schedule.unroll)
        return after, max_over_batch(after.step_count - before.step_count) == schedule.block_size

    return while_loop(lambda carry: carry[1], advance_block, (start, jnp.array(True)))[0]


def _commit_step(should_step: Array, chunk: StepChunk, params: Any, state: PyTree) -> StepChunk:
    params, state = select_tree(should_step, (params, state), chunk[:2])
    return StepChunk(params, state, chunk.step_count + should_step.astype(jnp.int32), chunk.extra)


def _finish_chunk(run: RunState, chunk: StepChunk, **fields: Any) -> RunState:
    return run._replace(
        params=chunk.params,
        optimizer_state=chunk.optimizer_state,
        step_count=chunk.step_count,
        **fields,
    )


def _measure_step(
    problem: Problem, anchor: PyTree, chunk: StepChunk, following: StepChunk, distance: Array
) -> Signals:
    """The signals of a deterministic step from `chunk` to `following`."""
    step_length = _measure_distance(following.params, chunk.params)
    is_stuck, anchor_gap = jnp.array(False), jnp.full_like(step_length, jnp.nan)
    if is_autonomous(problem, chunk.optimizer_state):
        is_stuck = step_length == 0
        if not problem.optimizer.is_monotone:  # Its state changes only with the parameters.
            anchor_gap = _measure_distance(chunk.params, anchor)
            if jax.tree.leaves(chunk.optimizer_state):
                is_stuck &= jnp.all(flatten(following[1]) == flatten(chunk.optimizer_state))
    # The step after the last one is never taken.
    is_diverged = ~(step_length < jnp.inf) & (chunk.step_count < problem.max_steps)
    return Signals(step_length, distance, anchor_gap, is_stuck, is_diverged)


def _measure_distance(left: PyTree, right: PyTree) -> Array:
    return max_abs(optax.tree.sub(*upcast((left, right))))


def _add_loss_signal(problem: Problem, signals: Signals, loss: Array) -> Signals:
    is_diverged = signals.is_diverged | ~jnp.isfinite(loss)
    if problem.max_loss is not None:
        is_diverged |= loss > problem.max_loss
    return signals._replace(is_diverged=is_diverged)


def _should_step(run: RunState, chunk: StepChunk, signals: Signals, limit: Array) -> Array:
    trigger = get_trigger(run.verdict, signals, chunk.step_count - run.anchor_step)
    return (trigger == CheckTrigger.NONE.value) & (chunk.step_count < limit)


def _propose_step(problem: Problem, chunk: StepChunk) -> tuple[StepChunk, Array, PyTree]:
    params, state, (loss, grads) = take_step(
        problem.objective, problem.optimizer, jnp.int32(0), *chunk[:2]
    )
    return StepChunk(params, state, chunk.step_count), loss.astype(problem.tol.dtype), grads


def _take_scalar_steps(problem: Problem, run: RunState, limit: Array) -> tuple[RunState, Signals]:
    """The loss's value would double the cost of a step, so it is computed once for each chunk."""
    anchor = get_layout(run.params).unflatten(run.anchor)
    # The signals after the loop decide, and may round differently from those in it. So a run that
    # they have let pass takes its next step regardless, or it could pause there for ever.
    has_passed = (run.verdict.step_length >= 0).astype(jnp.int32)
    forced_limit = jnp.minimum(run.step_count + has_passed, limit)

    def measure(chunk: StepChunk, distance: Array) -> tuple[StepChunk, Signals, Array]:
        following, loss, _ = _propose_step(problem, chunk)
        return following, _measure_step(problem, anchor, chunk, following, distance), loss

    def advance(chunk: StepChunk) -> StepChunk:
        # Here only the comparison with the threshold matters, which needs no division.
        slope, curvature = compute_derivatives(problem.objective, chunk.params)
        is_near = jnp.abs(slope) <= run.verdict.convergence_threshold * jnp.maximum(curvature, 0)
        following, signals, loss = measure(
            chunk, jnp.where(is_near, 0, jnp.full_like(slope, jnp.inf))
        )
        if problem.max_loss is not None:
            signals = _add_loss_signal(problem, signals, loss)
        should_step = _should_step(run, chunk, signals, limit) | (chunk.step_count < forced_limit)
        if problem.schedule.unroll == 1:  # Or XLA evaluates the signals once for each output.
            should_step = jax.lax.optimization_barrier(should_step)
        return _commit_step(should_step, chunk, *following[:2])

    start = StepChunk(run.params, run.optimizer_state, run.step_count)
    chunk = _repeat_until_paused(problem.schedule, advance, start)
    distance = jnp.abs(compute_newton_step(problem.objective, chunk.params))
    _, signals, loss = measure(chunk, distance)
    ranges = update_loss_ranges(run.loss_ranges, problem.trend_window, chunk.step_count, loss)
    run = _finish_chunk(run, chunk, loss=loss, loss_ranges=ranges)
    return run, _add_loss_signal(problem, signals, loss)


def _take_full_batch_steps(
    problem: Problem, run: RunState, limit: Array
) -> tuple[RunState, Signals]:
    """The parameters are one vector here, so that watching them costs no kernel for each leaf."""
    window, layout = problem.trend_window, get_layout(run.params)

    def advance(chunk: StepChunk) -> StepChunk:
        unflattened = chunk._replace(params=layout.unflatten(chunk.params))
        following, loss, grads = _propose_step(problem, unflattened)
        following = following._replace(params=flatten(following.params))
        grad, secant = flatten(grads), chunk.extra.secant
        signals = _measure_step(problem, run.anchor, chunk, following, loss)
        # Newton's step along the path. Without a secant, a run at rest may be at a minimiser.
        slope, slope_change = max_abs(grad), max_abs(grad - secant.grad)
        has_secant = (secant.step_length > 0) & (slope_change > 0)
        is_at_rest = (slope == 0) | (chunk.step_count >= problem.max_steps)
        distance = jnp.where(is_at_rest, signals.step_length, jnp.inf)
        distance = jnp.where(has_secant, slope / slope_change * secant.step_length, distance)
        signals = _add_loss_signal(problem, signals._replace(distance_estimate=distance), loss)

        should_step = _should_step(run, chunk, signals, limit)
        curvature = jnp.where(has_secant, slope_change / secant.step_length, 0)
        peak_curvature = jnp.maximum(secant.peak_curvature, curvature)
        following_secant = Secant(grad, signals.step_length, curvature, peak_curvature)
        extra = _FullBatchExtra(
            select_tree(should_step, following_secant, secant),
            signals,
            loss,
            jnp.where(chunk.step_count == 0, loss, chunk.extra.initial_loss),
            update_loss_ranges(chunk.extra.loss_ranges, window, chunk.step_count, loss),
        )
        return _commit_step(should_step, chunk._replace(extra=extra), *following[:2])

    assert run.secant is not None
    no_signals = Signals(run.loss, run.loss, run.loss, jnp.array(False), jnp.array(False))
    extra = _FullBatchExtra(run.secant, no_signals, run.loss, run.initial_loss, run.loss_ranges)
    start = StepChunk(flatten(run.params), run.optimizer_state, run.step_count, extra)
    chunk = _repeat_until_paused(problem.schedule, advance, start)
    fields = chunk.extra._asdict()
    signals = fields.pop("signals")
    chunk = chunk._replace(params=layout.unflatten(chunk.params))
    return _finish_chunk(run, chunk, **fields), signals


def _take_stochastic_steps(
    problem: Problem, run: RunState, is_active: Array
) -> tuple[RunState, Signals, Array]:
    """Runs under one `vmap` take the same step at the same time, and so share its minibatch."""

    def min_over_active(value: Array) -> Array:
        return -max_over_batch(jnp.where(is_active, -value, -MAX_COUNT))

    first_step = min_over_active(run.step_count)
    is_active &= run.step_count == first_step
    limit = min_over_active(_get_step_limit(problem, run))
    limit = jnp.where(is_active, limit, run.step_count)

    def advance(chunk: StepChunk) -> StepChunk:
        step = chunk.extra
        params, state, _ = take_step(problem.objective, problem.optimizer, step, *chunk[:2])
        # NaN soon reaches every leaf, so the smallest one tells when. The chunk's end checks all.
        leaves = (leaf for leaf in reversed(jax.tree.leaves(chunk.params)) if leaf.size)
        is_finite = jnp.isfinite(min(leaves, key=jnp.size)).all()
        should_step = (chunk.step_count == step) & (step < limit) & is_finite
        return _commit_step(should_step, chunk._replace(extra=step + 1), params, state)

    start = StepChunk(run.params, run.optimizer_state, run.step_count, first_step)
    chunk = _repeat_until_paused(problem.schedule, advance, start)
    step_count, window = chunk.step_count, problem.trend_window

    taken = jnp.maximum(step_count - run.step_count, 1).astype(problem.tol.dtype)
    speed = max_abs(flatten(chunk.params) - flatten(run.params)) / taken
    assert run.peak_speed is not None
    peak_speed = jnp.maximum(run.peak_speed, speed)
    # A run with a tiny rate is slow from the start, and is no nearer a minimiser for that.
    has_slowed = (speed <= peak_speed / 16) & (step_count > run.step_count)
    distance = jnp.where(has_slowed, CHUNK_SIZE * speed, jnp.inf)
    is_diverged = (step_count < limit) | ~(speed < jnp.inf)
    signals = Signals(speed, distance, jnp.full_like(speed, jnp.nan), jnp.array(False), is_diverged)

    is_sample = jnp.logical_or(*window.get_parts(step_count))
    is_sample &= window.get_next_sample_step(step_count - 1) == step_count
    is_needed = is_sample | is_diverged | (distance <= run.verdict.convergence_threshold)
    is_needed |= problem.max_loss is not None
    if run.next_record_step is not None:
        is_needed |= step_count == run.next_record_step
    loss = run_if_any(is_active & is_needed, lambda: problem.evaluate_loss(chunk.params), run.loss)
    ranges = update_loss_ranges(
        run.loss_ranges, window, step_count, jnp.where(is_sample, loss, jnp.nan)
    )
    run = _finish_chunk(run, chunk, loss=loss, loss_ranges=ranges, peak_speed=peak_speed)
    return run, _add_loss_signal(problem, signals, loss), is_active
