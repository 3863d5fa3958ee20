"""Reading a sweep's axes and values for a picture."""

from typing import Any

import numpy as np

from .. import Solution
from ._style import choose_scale

_MAX_CELLS = 1024  # For each side. A picture has no more pixels than that.


def require_axes(grid: Any, *allowed_counts: int) -> dict[str, Any]:
    count = len(grid.axes or ()) if isinstance(grid, Solution) else 0
    if not count or (allowed_counts and count not in allowed_counts):
        words = " or ".join(("one", "two")[x - 1] for x in allowed_counts) or "one or more"
        raise ValueError(f"grid must be the result of a sweep over {words} axes, got {count}")
    return grid.axes


def get_values(grid: Solution, values: Any) -> tuple[str, np.ndarray]:
    """A label, and one number for each run."""
    label, shape = "value", np.shape(grid.status)
    if isinstance(values, str):
        named = vars(grid) | (grid.metrics if isinstance(grid.metrics, dict) else {})
        choices = [name for name, x in named.items() if getattr(x, "shape", None) == shape]
        if values not in choices:
            raise ValueError(f"values must be an array or one of {choices}, got {values!r}")
        label, values = values, named[values]
    if np.shape(values) != shape:
        raise ValueError(f"values must have the grid's shape {shape}, got {np.shape(values)}")
    return label, np.asarray(values, float)


def get_drawable_axis(name: str, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """An axis's distinct finite values in order, thinned to fit, and their indices in the grid."""
    distinct, indices = np.unique(np.asarray(values, float), return_index=True)
    kept = np.flatnonzero(np.isfinite(distinct))
    if not kept.size:
        raise ValueError(f"axis {name!r} has no finite value to draw")
    kept = kept[:: -(-kept.size // _MAX_CELLS)]
    return distinct[kept], indices[kept]


def get_edges(centers: np.ndarray) -> np.ndarray:
    if centers.size == 1:
        return centers + np.array([-0.5, 0.5])
    logarithmic = choose_scale(centers) == "log"
    padded = np.pad(np.log(centers) if logarithmic else centers, 1, "reflect", reflect_type="odd")
    edges = (padded[1:] + padded[:-1]) / 2
    return np.exp(edges) if logarithmic else edges
