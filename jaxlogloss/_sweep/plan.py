"""How a sweep is divided among workers, cohorts and batches."""

import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from .._core.jaxprs import iterate_equations
from .._core.memory import count_bytes, get_device_memory_limit
from .._solver.state import LoopSchedule, Mode, init_run, is_tiny
from .grid import Grid

_LINALG_PRIMITIVES = {x for x in vars(jax.lax.linalg).values() if isinstance(x, Primitive)}
_CPU_CACHE_BYTES = 2**17
_MAX_CPU_BATCH_SIZE = 256
_MAX_ACCELERATOR_BATCH_SIZE = 2**18


class ResourceEstimate(NamedTuple):
    mode: Mode
    is_tiny: bool
    step_bytes: int  # What one more run adds to the intermediate values of a step.
    shared_bytes: int  # The data that a step reads.
    evaluation_bytes: int  # What one more run adds to the whole loss and the metrics.
    state_bytes: int
    run_blocks_pool: bool  # Whether one run blocks a thread of the CPU's pool: see `_blocks_pool`.
    batch_blocks_pool: bool  # Whether several runs together do.


class Plan(NamedTuple):
    is_cpu: bool
    cohort_size: int  # The runs whose state a worker holds at once.
    batch_size: int  # The runs that step together.
    check_batch_size: int
    max_chunks: int  # For each batch in a pass. Between passes, the sweep can be interrupted.
    min_occupancy: float  # A batch is compacted once only this share of its runs is stepping.
    schedule: LoopSchedule
    keep_params: bool


def estimate_resources(grid: Grid) -> ResourceEstimate:
    """`grid` may hold shapes in place of arrays."""

    def evaluate(grid: Grid, index: Array, is_step: bool) -> Any:
        problem = grid.get_problem(index)
        # After the first step, the parameters differ among points even if the start does not.
        params = jax.tree.map(lambda x: x + index.astype(x.dtype), problem.start)
        if is_step:
            return problem.objective.evaluate_step(jnp.int32(0), params)
        return problem.objective(params), problem.recorder.compute_metrics(
            problem.objective, params
        )

    def trace(run_count: int, is_step: bool) -> list[Any]:
        batched = jax.vmap(lambda grid, index: evaluate(grid, index, is_step), (None, 0))
        return list(
            iterate_equations(
                jax.make_jaxpr(batched)(grid, np.zeros(run_count, np.int32)).jaxpr, "cpu"
            )
        )

    def count_output_bytes(equations: list[Any]) -> int:
        simple = (x for x in equations if not any(hasattr(y, "eqns") for y in x.params.values()))
        return count_bytes([y.aval for x in simple for y in x.outvars if hasattr(y.aval, "dtype")])

    problem = jax.eval_shape(Grid.get_problem, grid, np.int32(0))
    steps, evaluations = ([trace(count, is_step) for count in (1, 2)] for is_step in (True, False))
    step_bytes, evaluation_bytes = (
        max(1, count_output_bytes(two) - count_output_bytes(one))
        for one, two in (steps, evaluations)
    )
    return ResourceEstimate(
        problem.mode,
        is_tiny(problem.objective, problem.start),
        step_bytes,
        count_bytes(problem.objective.loss),
        evaluation_bytes,
        count_bytes(jax.eval_shape(init_run, problem)),
        *(any(map(_blocks_pool, equations)) for equations in evaluations),
    )


def choose_devices(estimate: ResourceEstimate, point_count: int) -> list[Any]:
    """One device for each worker."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        # One CPU device stands for all the cores, so it is repeated.
        repeats = math.ceil(_count_cores() / len(devices))
        devices = devices[:1] if estimate.run_blocks_pool else devices * repeats
    return devices[:point_count]


def choose_plan(platform: str, estimate: ResourceEstimate, share: int, keep_params: bool) -> Plan:
    """`share` is the number of points for each worker."""
    make_plan = _plan_for_cpu if platform == "cpu" else _plan_for_accelerator
    return make_plan(estimate, share, keep_params)


def _plan_for_cpu(estimate: ResourceEstimate, share: int, keep_params: bool) -> Plan:
    """Small batches stay in cache."""
    budget = _CPU_CACHE_BYTES
    # Shared data that does not fit in the cache is read once for each batch.
    if estimate.mode is not Mode.STOCHASTIC and estimate.shared_bytes > 4 * budget:
        budget = max(budget, min(8 * estimate.shared_bytes, 2**26))
    fitting = min(
        budget // estimate.step_bytes, 2**28 // estimate.evaluation_bytes, _MAX_CPU_BATCH_SIZE
    )
    batch_size = _round_down(
        1 if estimate.batch_blocks_pool else min(fitting, max(share // 4, min(share, 8)))
    )
    # A cohort's last passes are sparse, which favours few cohorts. Load balance favours many.
    batch_count = share // batch_size // (1 if estimate.is_tiny else 8)
    batch_count = min(batch_count, 2**25 // (estimate.state_bytes * batch_size), 128)
    cohort_size = batch_size * _round_down(batch_count)
    is_vectorized = estimate.is_tiny and batch_size > 1
    return Plan(
        is_cpu=True,
        cohort_size=cohort_size,
        batch_size=batch_size,
        check_batch_size=min(batch_size, 64),
        max_chunks=int(np.clip(2**28 // (cohort_size * estimate.step_bytes), 1, 16)),
        min_occupancy=_choose_min_occupancy(estimate),
        schedule=LoopSchedule(13 if is_vectorized else 1),
        keep_params=keep_params,
    )


def _plan_for_accelerator(estimate: ResourceEstimate, share: int, keep_params: bool) -> Plan:
    """Batches are just large enough to fill the device, so that early exits shorten a pass."""
    memory = get_device_memory_limit()
    # The reverse pass and a Hessian product hold a few times the forward pass's values.
    fitting = min(2**29 // estimate.step_bytes, memory // (16 * estimate.evaluation_bytes))
    largest = _round_down(min(fitting, _MAX_ACCELERATOR_BATCH_SIZE))
    batch_count = math.ceil(share / largest)
    batch_size = math.ceil(share / batch_count)
    fitting_count = min(memory // 8, 2**30) // (estimate.state_bytes * batch_size)
    cohort_count = math.ceil(batch_count / max(1, fitting_count))
    cohort_size = batch_size * math.ceil(batch_count / cohort_count)
    return Plan(
        is_cpu=False,
        cohort_size=cohort_size,
        batch_size=batch_size,
        # Few runs of a model need a check, and each costs many steps.
        check_batch_size=batch_size if estimate.is_tiny else min(batch_size, 256),
        max_chunks=int(np.clip(2**33 // (cohort_size * estimate.step_bytes), 1, 32)),
        min_occupancy=_choose_min_occupancy(estimate),
        schedule=LoopSchedule(65, 13) if estimate.is_tiny else LoopSchedule(13),
        keep_params=keep_params,
    )


def _choose_min_occupancy(estimate: ResourceEstimate) -> float:
    if estimate.mode is Mode.STOCHASTIC:
        return 0.0  # All batches take equally many steps, so that their runs stay in lockstep.
    return 0.5 if estimate.is_tiny else 0.8  # For tiny steps, compacting is a large cost.


def _round_down(count: int) -> int:
    """To a power of two: XLA's CPU code is far slower on some other sizes."""
    return 1 << (max(count, 1).bit_length() - 1)


def _blocks_pool(equation: Any) -> bool:
    """On the CPU, an FFT or a batch of LAPACK calls waits for the thread pool that it runs on.

    As many of them at once as there are cores wait for ever.
    """
    if equation.primitive in _LINALG_PRIMITIVES:
        return math.prod(equation.invars[0].aval.shape[:-2]) > 1
    return equation.primitive is jax.lax.fft_p


def _count_cores() -> int:
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1
