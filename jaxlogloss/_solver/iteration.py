"""The three operations from which `solve` and `sweep` both build a run.

`advance_run` takes a chunk of steps and may request a check, which `run_cycle_check` or
`run_minimum_check` carries out. Each leaves a run that does not need it unchanged.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._core.control_flow import run_if_any
from .._core.dtypes import PyTree, cast_result, get_epsilon, use_full_precision
from .._core.tree_math import flatten, has_nan, select_tree
from .._core.validation import MAX_COUNT, nan_unless
from .._optimizers.dynamics import Dynamics
from .._termination.criteria import (
    Check,
    Verdict,
    add_diagnosis,
    apply_cycle_evidence,
    apply_minimum_evidence,
    apply_trigger,
    get_trigger,
)
from .._termination.cycle import MAX_PERIOD, check_cycle, is_rounding_jitter
from .._termination.minimum import check_minimum
from .._termination.scalar import check_scalar_minimum
from .._termination.status import RUNNING, Diagnosis, Status
from .._termination.trend import Trend, classify_trend
from .solution import Solution
from .state import Mode, Problem, RunState, is_autonomous
from .stepping import take_steps

Operation = Callable[[Problem, RunState], RunState]


def advance_run(problem: Problem, run: RunState) -> RunState:
    is_expired = run.verdict.is_stepping & (run.step_count - run.anchor_step >= MAX_PERIOD)
    run = _move_anchor(run, is_expired)
    run, signals, is_active = take_steps(problem, run)
    trigger = get_trigger(run.verdict, signals, run.step_count - run.anchor_step)
    is_out_of_steps = run.step_count >= problem.max_steps
    verdict = apply_trigger(run.verdict, trigger, signals, is_out_of_steps, problem.tol)
    if problem.mode is Mode.SCALAR:
        verdict = _apply_scalar_check(problem, run, verdict)
    run = run._replace(verdict=select_tree(is_active, verdict, run.verdict))
    return run if run.next_record_step is None else _record_history(problem, run, is_active)


def run_cycle_check(problem: Problem, run: RunState) -> RunState:
    is_requested = run.verdict.pending_check == Check.CYCLE.value
    max_period = jnp.where(is_requested, run.step_count - run.anchor_step, 0)
    # With momentum, repeated parameters prove nothing: the state must repeat too.
    dynamics = Dynamics(problem.objective, problem.optimizer, run.params, run.optimizer_state)
    epsilon = get_epsilon((run.params, run.optimizer_state))
    unroll = min(problem.schedule.unroll, 8)
    with use_full_precision():
        period, gap = check_cycle(
            dynamics, max_period, run.step_count, problem.tol, epsilon, unroll
        )
    is_exact_return = run.verdict.return_threshold == 0
    if jax.tree.leaves(run.optimizer_state):
        is_exact_return &= gap == 0
    is_narrow = is_rounding_jitter(run.verdict.step_length, flatten(run.params), problem.epsilon)
    tol = None if problem.mode is Mode.SCALAR else problem.tol
    verdict = apply_cycle_evidence(run.verdict, period, is_exact_return, is_narrow, tol)
    run = run._replace(verdict=select_tree(is_requested, verdict, run.verdict))
    return _move_anchor(run, is_requested)


def run_minimum_check(problem: Problem, run: RunState) -> RunState:
    is_requested = run.verdict.pending_check == Check.MINIMUM.value
    # For a run that has ended, a better estimate of the error is worth a few percent of its cost.
    budget = jnp.select(
        [run.verdict.status == Status.STALLED.value, run.verdict.status != RUNNING],
        [100 + run.step_count // 25, 4 + run.step_count // 25],
    )
    with use_full_precision():
        evidence = check_minimum(
            *problem.objective.flatten(run.params),
            problem.tol,
            problem.epsilon,
            problem.objective.curvature_floor,
            product_budget=budget,
            is_requested=is_requested,
        )
    verdict = apply_minimum_evidence(run.verdict, evidence, problem.tol, problem.epsilon)
    return run._replace(verdict=select_tree(is_requested, verdict, run.verdict))


def get_checks(problem: Problem, run: RunState) -> dict[Check, Operation]:
    """The checks that this kind of run can request, in the order in which to try them."""
    checks: dict[Check, Operation] = {}
    if is_autonomous(problem, run.optimizer_state) and not problem.optimizer.is_monotone:
        checks[Check.CYCLE] = run_cycle_check
    if problem.mode is not Mode.SCALAR or not problem.objective.has_known_optimum:
        checks[Check.MINIMUM] = run_minimum_check
    return checks


def build_solution(problem: Problem, run: RunState) -> Solution:
    """The solution of a run that has finished, with its trainable parameters and no metrics."""
    verdict, params = run.verdict, run.params
    # A loss that is NaN from the start, with NaN in its data, had a traced value out of range.
    has_invalid_data = has_nan(problem.objective.loss) & jnp.isnan(run.initial_loss)
    status = jnp.where(has_invalid_data, jnp.int32(Status.INVALID), verdict.status)
    is_valid = status != Status.INVALID.value
    trend = jnp.select(
        [status == x.value for x in (Status.MAX_STEPS, Status.CYCLE, Status.DIVERGED)],
        [
            classify_trend(run.loss_ranges, run.initial_loss, run.loss),
            jnp.int8(Trend.OSCILLATING),
            jnp.int8(Trend.INCREASING),
        ],
        jnp.int8(Trend.FLAT),
    )
    diagnosis = verdict.diagnosis
    if problem.max_loss is not None:
        is_above = jnp.isfinite(run.loss) & (run.loss > problem.max_loss)
        diagnosis = add_diagnosis(diagnosis, Diagnosis.EXCEEDED_MAX_LOSS, is_above)

    def report(value: Array) -> Array:
        return cast_result(nan_unless(is_valid, value), params)

    return Solution(
        params=jax.tree.map(functools.partial(nan_unless, is_valid), params),
        loss=report(run.loss),
        status=status,
        steps=run.step_count,
        error=report(verdict.error),
        period=verdict.period,
        condition=report(verdict.condition),
        initial_loss=report(run.initial_loss),
        trend=trend,
        diagnosis=diagnosis.astype(jnp.int8),
        history=problem.recorder.build_history(run.history_rows),
    )


def add_metrics(problem: Problem, solution: Solution) -> Solution:
    metrics = problem.recorder.compute_metrics(problem.objective, solution.params)
    return dataclasses.replace(solution, metrics=metrics)


def _move_anchor(run: RunState, should_move: Array) -> RunState:
    return run._replace(
        anchor=jnp.where(should_move, flatten(run.params), run.anchor),
        anchor_step=jnp.where(should_move, run.step_count, run.anchor_step),
    )


def _apply_scalar_check(problem: Problem, run: RunState, verdict: Verdict) -> Verdict:
    """For one variable, the check costs less than scheduling it. A flat point needs more."""
    with use_full_precision():
        evidence = check_scalar_minimum(problem.objective, run.params, problem.tol, problem.epsilon)
    is_skipped = verdict.status == Status.DIVERGED.value
    if not problem.objective.has_known_optimum:
        is_skipped |= evidence.is_flat
    evidence = evidence._replace(is_flat=jnp.array(False))
    checked = apply_minimum_evidence(verdict, evidence, problem.tol, problem.epsilon)
    return select_tree(is_skipped, verdict, checked)


def _record_history(problem: Problem, run: RunState, is_active: Array) -> RunState:
    recorder, is_due = problem.recorder, is_active & (run.step_count == run.next_record_step)
    assert recorder.interval is not None and run.next_record_step is not None

    def compute_metrics() -> PyTree:
        return recorder.compute_metrics(problem.objective, run.params)

    metrics = None
    if recorder.metrics is not None:
        shapes = jax.eval_shape(compute_metrics)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        metrics = run_if_any(is_due, compute_metrics, zeros)
    interval = jnp.minimum(recorder.interval, MAX_COUNT - run.step_count)
    return run._replace(
        history_rows=recorder.write_row(
            run.history_rows, run.step_count, is_due, (run.loss, metrics)
        ),
        next_record_step=jnp.where(is_due, run.step_count + interval, run.next_record_step),
    )
