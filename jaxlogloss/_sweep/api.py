"""`solve` over the outer product of named axes."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core.dtypes import PyTree, use_native_precision_on_cpu
from .._core.memory import count_bytes, require_memory
from .._core.tracing import is_inside_transformation
from .._core.validation import (
    MAX_COUNT,
    NON_NEGATIVE,
    validate_callable,
    validate_range,
    validate_shape,
    validate_traceable_count,
)
from .._solver.solution import Solution
from .._solver.solve import solve_problem
from .._solver.state import LOSS_LIMIT
from .executor import describe_shape, solve_grid
from .grid import Grid, build_grid, validate_axes
from .scheduler import discard_params


def sweep(
    problem: Callable[..., tuple[Any, ...]],
    axes: Mapping[str, Any],
    *,
    tol: Any = None,
    max_steps: Any = 10_000,
    max_loss: Any = None,
    metrics: Any = None,
    record_every: int | None = None,
    keep_params: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Solution:
    """Run `solve` at every point of a grid, on every core, device and process.

    The result holds NumPy arrays with one leading dimension for each axis, and the `.axes`. A point
    whose values are out of range is `INVALID`, and affects no other. Under `jit`, `vmap` or `grad`
    a sweep is a plain vmapped `solve`, in which every point waits for the slowest.

    Args:
        problem: Takes one traced value of each axis, by name. Returns the `loss`, the `params`,
            and a learning rate, an Optax optimizer or `None`.
        axes: Each axis's name and its values, in one dimension.
        tol: As for `solve`, like `max_steps`, `max_loss`, `metrics` and `record_every`.
        keep_params: If false, `.params` is `None`, and memory does not grow with the model's size.
        checkpoint: A file that keeps the finished points. The same call resumes from it.
        progress: Whether to show a progress bar on standard error.

    >>> from jaxlogloss import LogLoss
    >>> grid = sweep(lambda p, lr: (LogLoss(p), 0.0, lr), {"p": [0.3, 0.5], "lr": [4, 10, 13.5]})
    >>> grid.period[0].tolist()
    [0, 2, 4]
    """
    axes = validate_axes(validate_callable("problem", problem), axes)
    shape = tuple(values.size for values in axes.values())
    if math.prod(shape) > MAX_COUNT:
        count = math.prod(shape)
        raise ValueError(f"{describe_shape(shape)} has {count:,}, and the most is {MAX_COUNT:,}")

    # The options are checked here while concrete, and once more when the dtype is known.
    options = {"tol": tol, "max_loss": max_loss}
    for name, allowed in {"tol": NON_NEGATIVE, "max_loss": LOSS_LIMIT}.items():
        if options[name] is not None:
            options[name] = validate_shape(name, validate_range(name, options[name], allowed), ())
    static_options = {"metrics": metrics, "record_every": record_every}
    # The length of a history is a shape.
    budget = options if record_every is None else static_options
    budget["max_steps"] = validate_traceable_count("max_steps", max_steps)

    if not is_inside_transformation():
        with use_native_precision_on_cpu():
            grid = build_grid(problem, axes, options, static_options)
            solution, constants = solve_grid(grid, bool(keep_params), checkpoint, progress)
    elif checkpoint is None:
        grid = build_grid(problem, axes, options, static_options)
        solution, constants = _solve_traced_grid(grid, keep_params)
    else:
        raise ValueError("checkpoint needs concrete results: call sweep outside jit, vmap and grad")
    params = constants.merge(solution.params) if keep_params else None
    return dataclasses.replace(solution, params=params, axes=axes)


def _solve_traced_grid(grid: Grid, keep_params: bool) -> PyTree:
    def solve_point(index: Array) -> PyTree:
        problem = grid.get_problem(index)
        return discard_params(solve_problem(problem), problem, keep_params)

    row_bytes = count_bytes(jax.eval_shape(solve_point, jnp.int32(0)))
    require_memory(describe_shape(grid.shape), 2 * grid.point_count * row_bytes, on_device=True)
    rows = jax.vmap(solve_point)(jnp.arange(grid.point_count, dtype=jnp.int32))
    return jax.tree.map(lambda column: column.reshape(grid.shape + column.shape[1:]), rows)
