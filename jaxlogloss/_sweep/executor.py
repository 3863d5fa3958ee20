"""Sharing a grid among cores, devices and processes.

Processes take the points in turn. In each, workers are threads that take cohorts from one queue,
and never wait for each other.
"""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from .._core.dtypes import PyTree
from .._core.memory import count_bytes, require_memory
from .._solver.state import init_run
from .checkpoint import Checkpoint
from .grid import Grid
from .plan import (
    ResourceEstimate,
    choose_devices,
    choose_plan,
    estimate_resources,
)
from .scheduler import PADDING, Cohort, build_point_result, get_scheduler
from .table import ResultTable

_POLL_INTERVAL = 0.1  # Seconds.
_MIN_COLLECTION_INTERVAL = 1.0


def solve_grid(grid: Grid, keep_params: bool, checkpoint_path: Any, progress: bool) -> PyTree:
    """Return every point's solution and constants, as NumPy arrays in the shape of the grid."""
    leaves, structure = jax.tree.flatten(grid)
    estimate, row_shapes = _analyze_grid(structure, tuple(map(jax.typeof, leaves)), keep_params)
    point_count, process_count = grid.point_count, jax.process_count()
    # Gathering from several processes holds the parts and the whole.
    byte_count = point_count * count_bytes(row_shapes) * (1 if process_count == 1 else 3)
    require_memory(f"{describe_shape(grid.shape)}{_get_remedy(row_shapes)}", byte_count)

    table = ResultTable(row_shapes, math.ceil(point_count / process_count))
    checkpoint = None if checkpoint_path is None else Checkpoint(checkpoint_path, grid, table)
    row_count = len(range(jax.process_index(), point_count, process_count))
    if not table.is_finished[:row_count].all():
        _Execution(grid, estimate, table, row_count, keep_params, checkpoint).run(progress)
    columns = list(table.columns.values())
    if process_count > 1:
        from jax.experimental.multihost_utils import process_allgather

        parts = map(process_allgather, columns)
        columns = [x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:point_count] for x in parts]
    return table.assemble(columns, grid.shape)


def describe_shape(shape: tuple[int, ...]) -> str:
    return f"a grid of {' x '.join(f'{size:,}' for size in shape)} points"


def _get_remedy(row_shapes: PyTree) -> str:
    solution = row_shapes[0]
    if 2 * count_bytes(solution.history) > count_bytes(row_shapes):
        return " with its history (raise record_every)"
    is_mostly_params = 2 * count_bytes(solution.params) > count_bytes(row_shapes)
    return " with its params (pass keep_params=False)" if is_mostly_params else ""


@functools.lru_cache(maxsize=32)
def _analyze_grid(
    structure: Any, types: tuple[Any, ...], keep_params: bool
) -> tuple[ResourceEstimate, PyTree]:
    def build_first_result(grid: Grid) -> PyTree:
        index = jnp.int32(0)
        return build_point_result(grid, index, init_run(grid.get_problem(index)), keep_params)

    shapes = structure.unflatten(map(jax.ShapeDtypeStruct.like, types))
    return estimate_resources(shapes), jax.eval_shape(build_first_result, shapes)


class _Execution:
    """This process's share of one sweep."""

    def __init__(
        self,
        grid: Grid,
        estimate: ResourceEstimate,
        table: ResultTable,
        row_count: int,
        keep_params: bool,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._table, self._row_count, self._checkpoint = table, row_count, checkpoint
        self._mesh = jax.sharding.get_mesh()
        self._has_x64 = jax.enable_x64.value
        self._precision = jax.default_matmul_precision.value
        devices = choose_devices(estimate, row_count)
        is_distributed = any(len(getattr(x, "devices", set)()) > 1 for x in jax.tree.leaves(grid))
        if is_distributed or not self._mesh.empty:
            self._grids = [grid]  # The mesh is one worker, and its data stays where it is.
        else:
            copies = {device: jax.device_put(grid, device) for device in set(devices)}
            self._grids = [copies[device] for device in devices]
        # The plan depends on the whole grid, so that a resumed sweep rounds in the same way.
        share = math.ceil(row_count / len(self._grids))
        self._plan = choose_plan(devices[0].platform, estimate, share, keep_params)
        self._scheduler = get_scheduler(self._plan)

        self._cohorts: queue.SimpleQueue[int] = queue.SimpleQueue()
        is_resumed = table.is_finished.any()
        self._rows = (
            np.flatnonzero(~table.is_finished[:row_count]) if is_resumed else range(row_count)
        )
        for start in range(0, len(self._rows), self._plan.cohort_size):
            self._cohorts.put(start)
        self._finished_counts = [0] * len(self._grids)
        self._is_cancelled = threading.Event()

    def run(self, progress: bool) -> None:
        resumed_count = self._row_count - len(self._rows)
        bar = tqdm(total=self._row_count, initial=resumed_count, unit="run") if progress else None
        pool = ThreadPoolExecutor(len(self._grids))
        try:
            pending = {pool.submit(self._work, index) for index in range(len(self._grids))}
            while pending:
                done, pending = wait(pending, _POLL_INTERVAL, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if bar is not None:
                    bar.update(resumed_count + sum(self._finished_counts) - bar.n)
                if self._checkpoint and self._checkpoint.is_due:
                    self._checkpoint.save()
        finally:
            self._is_cancelled.set()
            pool.shutdown(wait=False)  # A pass cannot be interrupted, and Ctrl-C must not wait.
            if bar is not None:
                bar.close()
            if self._checkpoint:
                self._checkpoint.save()

    @contextlib.contextmanager
    def _enter_configuration(self) -> Iterator[None]:
        """JAX's configuration contexts do not reach other threads."""
        with (
            jax.enable_x64(self._has_x64),
            jax.default_matmul_precision(self._precision),
            contextlib.nullcontext() if self._mesh.empty else jax.set_mesh(self._mesh),
        ):
            yield

    def _work(self, worker_index: int) -> None:
        with self._enter_configuration(), contextlib.suppress(queue.Empty):
            while not self._is_cancelled.is_set():
                start = self._cohorts.get_nowait()
                rows = self._rows[start : start + self._plan.cohort_size]
                rows = (
                    np.arange(rows.start, rows.stop, dtype=np.int32)
                    if isinstance(rows, range)
                    else rows
                )
                self._run_cohort(worker_index, rows)

    def _run_cohort(self, worker_index: int, rows: np.ndarray) -> None:
        grid, earlier_count = self._grids[worker_index], self._finished_counts[worker_index]
        indices = np.full(self._plan.cohort_size, PADDING, np.int32)
        indices[: rows.size] = jax.process_index() + jax.process_count() * rows
        collected_count, next_collection_time = 0, time.monotonic() + _MIN_COLLECTION_INTERVAL
        for cohort, unfinished_count in self._scheduler.run(grid, indices):
            finished_count, start_time = rows.size - unfinished_count, time.monotonic()
            is_due = self._checkpoint and start_time > next_collection_time
            if finished_count > collected_count and (is_due or not unfinished_count):
                self._collect(grid, cohort, rows)
                collected_count, duration = finished_count, time.monotonic() - start_time
                next_collection_time = start_time + max(_MIN_COLLECTION_INTERVAL, 20 * duration)
            self._finished_counts[worker_index] = earlier_count + finished_count
            if self._is_cancelled.is_set():
                return

    def _collect(self, grid: Grid, cohort: Cohort, rows: np.ndarray) -> None:
        arrays = jax.tree.leaves(self._scheduler.build_results(grid, cohort))
        if not self._plan.is_cpu and len(arrays[0].devices()) == 1:
            # A copy through pinned memory is some 25 times as fast as one to pageable memory.
            arrays = jax.device_put(arrays, arrays[0].sharding.with_memory_kind("pinned_host"))
        *results, is_finished = map(np.asarray, arrays)
        self._table.write(rows, results, is_finished[: rows.size])
