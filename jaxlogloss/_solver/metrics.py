"""Users' metrics, and their history along a run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.dtypes import PyTree, get_working_dtype, is_floating
from .._core.memory import count_bytes, require_memory_per_problem
from .._core.objective import Objective
from .._core.parameters import Constants
from .._core.tracing import StagedFunction, stage_function
from .._core.validation import format_value, is_traced, validate_callable, validate_count


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """The values after 0, `record_every`, 2 `record_every`, ... steps, along one axis.

    Attributes:
        step: The numbers of those steps.
        loss: The loss on the whole data set, and NaN after the run has ended.
        metrics: The metrics in the same way, as floats, or `None`.
    """

    step: Array
    loss: Array
    metrics: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recorder:
    metrics: StagedFunction | None
    interval: int | None = dataclasses.field(metadata={"static": True})
    row_count: int = dataclasses.field(metadata={"static": True})

    def compute_metrics(self, objective: Objective, params: PyTree) -> PyTree:
        return None if self.metrics is None else self.metrics(params, objective.constants)

    def init_rows(self, objective: Objective, params: PyTree) -> PyTree:
        """The loss and the metrics for each recorded step, or `None` if none is recorded."""
        if self.interval is None:
            return None

        def allocate(value: Any) -> Array:
            dtype = value.dtype if is_floating(value) else float
            return jnp.full((self.row_count, *value.shape), jnp.nan, dtype)

        metrics = jax.eval_shape(Recorder.compute_metrics, self, objective, params)
        return jax.tree.map(allocate, (jnp.zeros((), get_working_dtype(params)), metrics))

    def write_row(self, rows: PyTree, step: Array, is_due: Array, values: PyTree) -> PyTree:
        assert self.interval is not None
        index = jnp.where(is_due, step // self.interval, self.row_count)
        return jax.tree.map(
            lambda x, y: x.at[index].set(y.astype(x.dtype), mode="drop"), rows, values
        )

    def build_history(self, rows: PyTree) -> History | None:
        if self.interval is None:
            return None
        return History(jnp.arange(self.row_count, dtype=jnp.int32) * self.interval, *rows)


NO_RECORDER = Recorder(None, None, 0)


def build_recorder(
    objective: Objective, params: PyTree, metrics: Any, record_every: Any, steps: Any
) -> Recorder:
    """Apply the bad-input policy to `metrics` and `record_every`."""
    if metrics is not None:
        validate_callable("metrics", metrics)
        metrics = stage_function(_evaluate_metrics, metrics, params, objective.constants)
    if record_every is None:
        return NO_RECORDER if metrics is None else Recorder(metrics, None, 0)
    interval = validate_count("record_every", record_every, minimum=1)
    if is_traced(steps):
        raise TypeError("max_steps sets the length of the history, and got traced: make it static")
    recorder = Recorder(metrics, interval, int(steps) // interval + 1)
    byte_count = count_bytes(jax.eval_shape(Recorder.init_rows, recorder, objective, params))
    description = f"a history of {recorder.row_count:,} rows (raise record_every)"
    # A loop holds its carry twice.
    require_memory_per_problem(description, 2 * byte_count, (objective, params))
    return recorder


def _evaluate_metrics(metrics: Any, params: PyTree, constants: Constants) -> PyTree:
    def validate(path: Any, value: Any) -> Array:
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufV"
        if not (is_numeric or isinstance(value, jax.Array | np.number | np.bool_ | int | float)):
            name = "metrics(params)" + jax.tree_util.keystr(path)
            raise TypeError(f"{name} must be an array, got {format_value(value)}")
        return jnp.asarray(value, jnp.result_type(value))

    result = metrics(constants.merge(params))
    if result is None:
        raise TypeError("metrics(params) must be an array or a pytree of arrays, got None")
    return jax.tree.map_with_path(validate, result)
