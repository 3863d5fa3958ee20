"""What a run did, as data."""

import dataclasses
from collections import OrderedDict
from typing import Any

import jax
import numpy as np
from jax import Array

from .._core.dtypes import PyTree
from .._core.validation import is_traced
from .labelling import convert_to_dataset
from .metrics import History
from .report import describe_grid, describe_run


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """What `solve` and `sweep` return. Print it for the verdict in words.

    A sweep's solution is indexed like its grid: `grid[i, j]` is the solution of one run.

    Attributes:
        params: The last iterate, or `None` for a sweep with `keep_params=False`.
        loss: The loss there, on the whole data set.
        status: A `Status`, as an integer array.
        steps: The number of updates.
        error: The distance to a minimiser as Newton's method estimates it. It is infinite if there
            is no minimiser nearby, or if the run was too far from converging to be checked.
        period: The length of a `CYCLE`, and otherwise 0.
        condition: A lower bound on the Hessian's condition number, from the last check.
        axes: For a sweep, each axis's values by name, in the order of the grid's dimensions.
        initial_loss: The loss at the start.
        trend: A `Trend`, as an integer array.
        diagnosis: The bits of `Diagnosis` that apply, as an integer array.
        metrics: The value of `metrics(params)`, or `None`.
        history: A `History` if `record_every` was given, or `None`.
    """

    params: PyTree
    loss: Array
    status: Array
    steps: Array
    error: Array
    period: Array
    condition: Array
    axes: OrderedDict[str, Any] | None = None
    initial_loss: Any = None
    trend: Any = None
    diagnosis: Any = None
    metrics: PyTree = None
    history: History | None = None

    def __str__(self) -> str:
        if is_traced(self):
            return repr(self)
        return describe_grid(self) if np.ndim(self.status) else describe_run(self)

    def __getitem__(self, index: Any) -> "Solution":
        indices = index if isinstance(index, tuple) else (index,)
        np.broadcast_to(False, np.shape(self.status))[indices]  # Raises if it is out of range.
        grid_rank = np.ndim(self.status)

        def select(leaf: Any) -> Any:
            is_array = hasattr(leaf, "shape")
            return leaf[*indices, *[slice(None)] * (leaf.ndim - grid_rank)] if is_array else leaf

        selected = jax.tree.map(select, dataclasses.replace(self, axes=None))
        return dataclasses.replace(selected, axes=self._select_axes(indices))

    def to_xarray(self) -> Any:
        """An `xarray.Dataset` with one named dimension for each axis. It needs the `xarray` extra.

        A pytree gives one variable for each leaf, such as `metrics_accuracy` or `history_loss`.
        """
        return convert_to_dataset(self)

    def _select_axes(self, indices: tuple[Any, ...]) -> OrderedDict[str, Any] | None:
        """The axes that remain, if each entry of the index applies to one axis alone."""
        if self.axes is None or any(x is None or np.ndim(x) > 1 for x in indices):
            return None
        position = next((i for i, x in enumerate(indices) if x is ...), len(indices))
        before, after = indices[:position], indices[position + 1 :]
        padding = [slice(None)] * (len(self.axes) - len(before) - len(after))
        remaining = OrderedDict(
            (name, values[x if isinstance(x, slice) else np.asarray(x)])
            for (name, values), x in zip(
                self.axes.items(), [*before, *padding, *after], strict=True
            )
            if isinstance(x, slice) or np.ndim(x)
        )
        shape = np.broadcast_to(False, np.shape(self.status))[indices].shape
        return remaining if shape and shape == tuple(map(len, remaining.values())) else None
