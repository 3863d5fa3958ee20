"""What defines a run, and what changes during one."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.dtypes import PyTree, get_epsilon, get_working_dtype, is_floating, use_full_precision
from .._core.objective import Objective, build_objective
from .._core.sharding import is_on_accelerator
from .._core.tree_math import count_entries, flatten, has_nan
from .._core.validation import (
    Range,
    validate_range,
    validate_shape,
    validate_tolerance,
    validate_traceable_count,
)
from .._optimizers.adapter import Optimizer, build_optimizer
from .._termination.criteria import Verdict, init_verdict
from .._termination.status import Diagnosis
from .._termination.trend import TrendWindow, init_loss_ranges, make_trend_window
from .metrics import Recorder, build_recorder

LOSS_LIMIT = Range("a number, not NaN", lambda x: x == x)
_TINY_MODEL_SIZE = 64


class Mode(enum.Enum):
    """How a run is watched between its checks."""

    SCALAR = enum.auto()  # One variable, where the Newton step is as cheap as any sign of it.
    FULL_BATCH = enum.auto()
    STOCHASTIC = enum.auto()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LoopSchedule:
    """The shape of the inner loops. It changes the speed, and not the result.

    On an accelerator, each test of a loop's condition is a synchronisation with the host, and a
    tiny step takes less time than its launch. On the CPU, unrolling is slower.
    """

    block_size: int = 1  # Steps between tests of the condition.
    unroll: int = 1  # Steps in each kernel.


_CPU_SCHEDULE = LoopSchedule()


def is_tiny(objective: Objective, params: PyTree) -> bool:
    """Whether a step is a few elementwise operations."""
    return count_entries((params, objective)) <= _TINY_MODEL_SIZE


def choose_loop_schedule(objective: Objective, params: PyTree) -> LoopSchedule:
    if not is_on_accelerator((params, objective)):
        return _CPU_SCHEDULE
    return LoopSchedule(13, 13 if is_tiny(objective, params) else 1)


class Problem(NamedTuple):
    objective: Objective
    start: PyTree
    optimizer: Optimizer
    tol: Array
    max_steps: Array
    max_loss: Array | None
    recorder: Recorder
    schedule: LoopSchedule

    @property
    def mode(self) -> Mode:
        if self.objective.is_stochastic:
            return Mode.STOCHASTIC
        return Mode.SCALAR if count_entries(self.start) == 1 else Mode.FULL_BATCH

    @property
    def epsilon(self) -> float:
        return get_epsilon(self.start)

    @property
    def trend_window(self) -> TrendWindow:
        # Each sample of a stochastic run costs a pass over the data.
        return make_trend_window(self.max_steps, 3 if self.mode is Mode.STOCHASTIC else 7)

    def evaluate_loss(self, params: PyTree) -> Array:
        with use_full_precision():
            return self.objective(params).astype(self.tol.dtype)


class Secant(NamedTuple):
    """The step before, from which the curvature along the path follows."""

    grad: Array
    step_length: Array
    curvature: Array
    peak_curvature: Array  # Over the whole run.


class RunState(NamedTuple):
    params: PyTree
    optimizer_state: PyTree
    step_count: Array
    anchor: Array  # An earlier iterate, as a vector.
    anchor_step: Array
    secant: Secant | None  # In full-batch mode.
    peak_speed: Array | None  # In stochastic mode: the largest movement per step in a chunk.
    loss: Array
    initial_loss: Array
    loss_ranges: Array
    history_rows: PyTree
    next_record_step: Array | None
    verdict: Verdict


def build_problem(
    loss: Any,
    params: PyTree,
    learning_rate: PyTree,
    optimizer: Any,
    *,
    tol: Any,
    max_steps: Any,
    max_loss: Any,
    metrics: Any,
    record_every: Any,
) -> Problem:
    """Apply the bad-input policy to the arguments of `solve`."""
    objective, start = build_objective(loss, params, take_steps=True)
    max_steps = validate_traceable_count("max_steps", max_steps)
    if max_loss is not None:
        max_loss = validate_range("max_loss", max_loss, LOSS_LIMIT, get_working_dtype(start))
        validate_shape("max_loss", max_loss, ())
    return Problem(
        objective,
        start,
        build_optimizer(objective, start, learning_rate, optimizer),
        validate_tolerance(tol, start),
        max_steps,
        max_loss,
        build_recorder(objective, start, metrics, record_every, max_steps),
        choose_loop_schedule(objective, start),
    )


def is_autonomous(problem: Problem, optimizer_state: PyTree) -> bool:
    """Whether the step is a fixed map. With a step counter or a key, a repeat proves nothing."""
    has_counter = not all(map(is_floating, jax.tree.leaves(optimizer_state)))
    return not (has_counter or problem.objective.is_stochastic)


def init_run(problem: Problem) -> RunState:
    params, mode, tol = problem.start, problem.mode, problem.tol
    anchor, zero, unknown = flatten(params), jnp.zeros_like(tol), jnp.full_like(tol, jnp.inf)
    # A full-batch step computes the loss, and so spares the program this copy of it.
    loss = unknown if mode is Mode.FULL_BATCH else problem.evaluate_loss(params)
    # Traced values that were out of range have become NaN by now.
    has_nan_input = has_nan((anchor, problem.optimizer, tol, problem.max_loss))
    is_valid = (problem.max_steps >= 0) & ~has_nan_input
    diagnosis = Diagnosis.STOCHASTIC * (mode is Mode.STOCHASTIC)
    diagnosis |= Diagnosis.AUTOMATIC_RATE * problem.optimizer.has_automatic_rate
    threshold = tol if mode is Mode.SCALAR else 2 * tol
    with use_full_precision():
        optimizer_state = problem.optimizer.init(problem.objective, params)
    return RunState(
        params=params,
        optimizer_state=optimizer_state,
        step_count=jnp.int32(0),
        anchor=anchor,
        anchor_step=jnp.int32(0),
        secant=Secant(jnp.zeros_like(anchor), zero, zero, zero)
        if mode is Mode.FULL_BATCH
        else None,
        peak_speed=zero if mode is Mode.STOCHASTIC else None,
        loss=loss,
        initial_loss=loss,
        loss_ranges=init_loss_ranges(tol.dtype),
        history_rows=problem.recorder.init_rows(problem.objective, params),
        next_record_step=None if problem.recorder.interval is None else jnp.int32(0),
        verdict=init_verdict(is_valid, threshold, problem.epsilon, diagnosis),
    )
