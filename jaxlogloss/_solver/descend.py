"""A fixed number of steps of descent."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.control_flow import scan
from .._core.dtypes import PyTree
from .._core.memory import count_bytes, require_memory_per_problem
from .._core.objective import Loss, Objective, build_objective
from .._core.sharding import jit_with_auto_axes
from .._core.validation import validate_count
from .._optimizers.adapter import Optimizer, build_optimizer, take_step
from .metrics import History, Recorder, build_recorder
from .state import choose_loop_schedule


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Descent:
    """What `descend` returns.

    Attributes:
        params: The parameters after the last step.
        path: `None`, or the parameters after 0, `save_every`, 2 `save_every`, ... steps, stacked
            along a new first axis.
        metrics: The value of `metrics(params)`, or `None`.
        history: A `History` if `record_every` was given, or `None`.
    """

    params: PyTree
    path: PyTree | None
    metrics: PyTree = None
    history: History | None = None


class _Iterate(NamedTuple):
    params: PyTree
    optimizer_state: PyTree
    step: Array


def descend(
    loss: Loss,
    params: PyTree,
    learning_rate: PyTree | None = None,
    *,
    steps: int,
    optimizer: Any = None,
    save_every: int | None = None,
    metrics: Any = None,
    record_every: int | None = None,
) -> Descent:
    """Take exactly `steps` steps of `params - learning_rate * grad(loss)(params)` or `optimizer`.

    Memory does not grow with `steps`, and in reverse mode it grows like their square root.

    Args:
        loss: A function from `params` to a scalar.
        params: The start: any pytree, or a whole Equinox module.
        learning_rate: A positive number, or a pytree prefix of `params` for per-layer rates. With
            neither this nor `optimizer`, the rate comes from the curvature, as in `curvature_rate`.
        steps: The number of updates. A new value recompiles.
        optimizer: Any Optax transformation, in place of `learning_rate`.
        save_every: If given, keep the start and every such iterate in `.path`.
        metrics: A function from `params` to a pytree of arrays, for `.metrics` and `.history`.
        record_every: If given, keep the loss and the metrics at every such step in `.history`.

    >>> from jaxlogloss import LogLoss
    >>> print(f"{descend(LogLoss(0.3), 0.0, 4.0, steps=2).params:.4f}")
    -0.8401
    """
    objective, start = build_objective(loss, params, full_precision=False, take_steps=True)
    staged_optimizer = build_optimizer(objective, start, learning_rate, optimizer)
    steps = validate_count("steps", steps)
    recorder = build_recorder(objective, start, metrics, record_every, steps)
    if save_every is not None:
        save_every = validate_count("save_every", save_every, minimum=1)
        row_count = steps // save_every + 1
        description = f"a path of {row_count:,} rows (raise save_every)"
        # A batch of paths is built in one layout and returned in another.
        byte_count = 2 * row_count * count_bytes((start, objective.constants))
        require_memory_per_problem(description, byte_count, (objective, start, staged_optimizer))
    unroll = choose_loop_schedule(objective, start).unroll
    result = _descend(objective, staged_optimizer, recorder, start, steps, save_every, unroll)

    constants = objective.constants
    if constants.structure is None:
        return result
    result = dataclasses.replace(result, params=constants.merge(result.params))
    if save_every is None:
        return result
    repeated = jax.tree.map(lambda x: jnp.broadcast_to(x, (row_count, *x.shape)), constants)
    return dataclasses.replace(result, path=repeated.merge(result.path))


@functools.partial(jit_with_auto_axes, static_argnums=(4, 5, 6))
def _descend(
    objective: Objective,
    optimizer: Optimizer,
    recorder: Recorder,
    start: PyTree,
    steps: int,
    save_every: int | None,
    unroll: int,
) -> Descent:
    def advance(iterate: _Iterate) -> _Iterate:
        params, state, _ = take_step(objective, optimizer, iterate.step, *iterate[:2])
        return _Iterate(params, state, iterate.step + 1)

    def save(iterate: _Iterate, path: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
        if save_every is not None:
            # Between saves this writes to the next row, which its own iterate later overwrites.
            index = (iterate.step + (save_every - 1)) // save_every
            mode = "promise_in_bounds" if interval == save_every else "drop"
            path = jax.tree.map(lambda x, y: x.at[index].set(y, mode=mode), path, iterate.params)
        if recorder.interval is None:
            return path, rows

        def record() -> PyTree:
            values = objective(iterate.params), recorder.compute_metrics(objective, iterate.params)
            return recorder.write_row(rows, iterate.step, jnp.array(True), values)

        if interval == recorder.interval:
            return path, record()
        return path, jax.lax.cond(iterate.step % recorder.interval == 0, record, lambda: rows)

    def advance_and_save(carry: Any) -> tuple[Any, None]:
        iterate = _repeat(advance, carry[0], interval, unroll)
        return (iterate, *save(iterate, *carry[1:])), None

    iterate = _Iterate(start, optimizer.init(objective, start), jnp.int32(0))
    path, rows, remaining_steps = None, recorder.init_rows(objective, start), steps
    if interval := math.gcd(save_every or 0, recorder.interval or 0):
        if save_every is not None:
            row_count = steps // save_every + 1
            path = jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape), x.dtype), start)
        block_count, remaining_steps = divmod(steps, interval)
        carry = (iterate, *save(iterate, path, rows))
        block_unroll = max(1, unroll // interval)
        (iterate, path, rows), _ = scan(advance_and_save, carry, block_count, block_unroll)
    params = _repeat(advance, iterate, remaining_steps, unroll).params
    metrics = recorder.compute_metrics(objective, params)
    return Descent(params, path, metrics, recorder.build_history(rows))


def _repeat[Carry](
    advance: Callable[[Carry], Carry], start: Carry, count: int, unroll: int
) -> Carry:
    """Apply `advance` in about sqrt(count) blocks, each of which reverse mode recomputes."""

    def iterate(function: Callable[[Carry], Carry], x: Carry, length: int, unroll: int) -> Carry:
        if length <= 1:
            return function(x) if length else x
        return scan(lambda x: (function(x), None), x, length, unroll)[0]

    block_size = unroll * max(1, math.isqrt(count) // unroll)
    # A block size that divides the count spares the program a second copy of the step.
    nearby = range(block_size, 3 * block_size, unroll)
    block_size = next((size for size in nearby if count % size == 0), block_size)
    advance_block = jax.checkpoint(
        lambda x: iterate(advance, x, block_size, unroll), prevent_cse=False
    )
    block_count, remainder = divmod(count, block_size)
    return iterate(advance, iterate(advance_block, start, block_count, 1), remainder, unroll)
