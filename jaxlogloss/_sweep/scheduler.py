"""Running a cohort of grid points to their verdicts, on one device.

The cohort's state stays on the device. Stepping and each kind of check are separate passes. A pass
gathers the runs that need it into dense batches, so a run that has finished, or that needs no
check, costs nothing in it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.control_flow import fori_loop, while_loop
from .._core.sharding import jit_with_auto_axes
from .._solver.iteration import add_metrics, advance_run, build_solution, get_checks
from .._solver.solution import Solution
from .._solver.state import Problem, RunState, init_run
from .._termination.criteria import Check
from .._termination.status import Status
from .grid import Grid
from .plan import Plan
from .table import unwrap_keys

PADDING = -1  # The grid index of a slot that holds no point.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,  # By default XLA fills half of an AVX-512 register.
    "xla_cpu_copy_insertion_use_region_analysis": True,  # Spares the loops a copy in every step.
}


class Cohort(NamedTuple):
    indices: Array  # Into the grid.
    runs: RunState


class Scheduler:
    """The compiled passes for one plan. Each is compiled when a cohort first needs it."""

    def __init__(self, plan: Plan) -> None:
        options: dict[str, Any] = {"compiler_options": _CPU_OPTIONS} if plan.is_cpu else {}

        def compile_pass(function: Callable[..., Any], *arguments: Any, **extra: Any) -> Any:
            bound = functools.partial(function, plan, *arguments)
            return jit_with_auto_axes(bound, **options, **extra)

        self._init = compile_pass(_init_cohort)
        self._advance = compile_pass(advance_cohort, donate_argnums=1)
        self._checks = {x: compile_pass(check_cohort, x, donate_argnums=1) for x in _CHECKS}
        self.build_results = compile_pass(_build_results)

    def run(self, grid: Grid, indices: np.ndarray) -> Iterator[tuple[Cohort, int]]:
        """Yield the cohort after each round of passes, with the number of its unfinished runs."""
        cohort, unfinished_count = self._init(grid, indices), 1
        while unfinished_count:
            cohort, counts = self._advance(grid, cohort)
            for check, apply in self._checks.items():
                if np.asarray(counts)[check]:
                    cohort, counts = apply(grid, cohort)
            unfinished_count = int(np.asarray(counts).sum())
            yield cohort, unfinished_count


get_scheduler = functools.lru_cache(maxsize=32)(Scheduler)
_CHECKS = (Check.CYCLE, Check.MINIMUM)


def build_point_result(grid: Grid, index: Array, run: RunState, keep_params: bool) -> Any:
    """One point's solution, and the constant leaves of its parameters."""
    problem = grid.get_problem(index)
    solution = add_metrics(problem, build_solution(problem, run))
    return discard_params(solution, problem, keep_params)


def discard_params(solution: Solution, problem: Problem, keep_params: bool) -> Any:
    if keep_params:
        return solution, problem.objective.constants
    return dataclasses.replace(solution, params=None), None


def advance_cohort(plan: Plan, grid: Grid, cohort: Cohort) -> tuple[Cohort, Array]:
    def advance_point(index: Array, run: RunState) -> RunState:
        return advance_run(grid.get_problem(index)._replace(schedule=plan.schedule), run)

    def count_stepping(runs: RunState) -> Array:
        return jnp.sum(runs.verdict.is_stepping, dtype=jnp.int32)

    is_one_batch = count_stepping(cohort.runs) <= plan.batch_size

    def advance_batch(batch: Cohort) -> RunState:
        # Go on while compacting would not pay. It cannot shorten a pass of one batch.
        minimum = (plan.min_occupancy * count_stepping(batch.runs).astype(float)).astype(jnp.int32)
        minimum = jnp.where(is_one_batch, 0, minimum)
        return while_loop(
            lambda carry: (count_stepping(carry[0]) > minimum) & (carry[1] < plan.max_chunks),
            lambda carry: (_map_runs(advance_point, batch.indices, carry[0]), carry[1] + 1),
            (batch.runs, jnp.int32(0)),
        )[0]

    return _update_selected(plan.batch_size, cohort, cohort.runs.verdict.is_stepping, advance_batch)


def check_cohort(plan: Plan, check: Check, grid: Grid, cohort: Cohort) -> tuple[Cohort, Array]:
    def check_point(index: Array, run: RunState) -> RunState:
        problem = grid.get_problem(index)._replace(schedule=plan.schedule)
        return get_checks(problem, run)[check](problem, run)

    is_selected = cohort.runs.verdict.pending_check == check.value
    return _update_selected(
        plan.check_batch_size, cohort, is_selected, lambda batch: _map_runs(check_point, *batch)
    )


def _init_cohort(plan: Plan, grid: Grid, indices: Array) -> Cohort:
    def init_point(index: Array) -> RunState:
        run = init_run(grid.get_problem(jnp.maximum(index, 0)))
        status = jnp.where(index == PADDING, jnp.int32(Status.INVALID), run.verdict.status)
        return run._replace(verdict=run.verdict._replace(status=status))

    return Cohort(
        jnp.maximum(indices, 0), jax.lax.map(init_point, indices, batch_size=plan.batch_size)
    )


def _build_results(plan: Plan, grid: Grid, cohort: Cohort) -> tuple[Any, Array]:
    def build(point: Cohort) -> Any:
        return build_point_result(grid, *point, plan.keep_params)

    return unwrap_keys(
        jax.lax.map(build, cohort, batch_size=plan.batch_size)
    ), cohort.runs.verdict.is_finished


def _map_runs(function: Callable[..., RunState], indices: Array, runs: RunState) -> RunState:
    if indices.size > 1:
        return jax.vmap(function)(indices, runs)
    # A batch of one would still transpose the operands of its matrix products.
    run = function(indices[0], jax.tree.map(lambda x: x[0], runs))
    return jax.tree.map(lambda x: x[None], run)


def _update_selected(
    batch_size: int, cohort: Cohort, is_selected: Array, update: Callable[[Cohort], RunState]
) -> tuple[Cohort, Array]:
    """Update the selected runs, in batches. Also count the runs that wait for each operation."""
    capacity = is_selected.size
    ranks = jnp.cumsum(is_selected, dtype=jnp.int32)
    slots = jnp.full(capacity + batch_size, capacity, jnp.int32)
    slots = slots.at[jnp.where(is_selected, ranks - 1, slots.size)].set(
        jnp.arange(capacity, dtype=jnp.int32), mode="drop"
    )

    def update_batch(batch_index: Array, runs: RunState) -> RunState:
        targets = jax.lax.dynamic_slice_in_dim(slots, batch_index * batch_size, batch_size)
        # The last batch is filled with copies of its first run, whose results are dropped.
        sources = jnp.where(targets < capacity, targets, targets[0])
        batch = jax.tree.map(
            lambda x: x.at[sources].get(mode="promise_in_bounds"), Cohort(cohort.indices, runs)
        )
        return jax.tree.map(
            lambda x, old, new: x if new is old else x.at[targets].set(new, mode="drop"),
            runs,
            batch.runs,
            update(batch),
        )

    if batch_size == capacity:
        runs = update(cohort)
    else:
        runs = fori_loop((ranks[-1] + batch_size - 1) // batch_size, update_batch, cohort.runs)
    is_waiting = [runs.verdict.pending_check == check.value for check in _CHECKS]
    counts = jnp.stack([runs.verdict.is_stepping, *is_waiting]).sum(axis=1, dtype=jnp.int32)
    return Cohort(cohort.indices, runs), counts
