"""Pictures of what the runs of a sweep achieved."""

import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from .. import LearningRateSearch, Solution
from ._grid import get_drawable_axis, get_edges, get_values, require_axes
from ._style import BLUE, GREY, VERMILION, choose_scale, get_axes

_MAX_CURVES = 256


def field_map(grid: Solution, values: Any = "loss", *, ax: Axes | None = None) -> Axes:
    """A two-axis sweep, coloured by one number for each run.

    Black marks a value that is not finite, and grey a loss above twice the initial loss.

    Args:
        values: The name of a field such as `"loss"`, `"steps"` or `"metrics"`, a key of the
            metrics, or an array in the shape of the grid.
    """
    (x_name, x), (y_name, y) = require_axes(grid, 2).items()
    label, array = get_values(grid, values)
    (x, columns), (y, rows) = get_drawable_axis(x_name, x), get_drawable_axis(y_name, y)
    array = array[np.ix_(columns, rows)].T
    ceiling = _get_ceiling(grid, label)
    colors = colormaps["viridis"].with_extremes(bad="black", over=GREY)

    ax = get_axes(ax)
    ax.set(xscale=choose_scale(x), yscale=choose_scale(y))
    norm = _choose_norm(array, ceiling)
    mesh = ax.pcolormesh(get_edges(x), get_edges(y), array, cmap=colors, norm=norm, rasterized=True)
    is_clipped = np.any(array[np.isfinite(array)] > ceiling)
    colorbar = ax.figure.colorbar(mesh, ax=ax, extend="max" if is_clipped else "neither")
    colorbar.set_label(label, parse_math=False)
    ax.set_xlabel(x_name, parse_math=False)
    ax.set_ylabel(y_name, parse_math=False)
    return ax


def rate_curve(
    grid: Solution, values: Any = None, *, axis: str | None = None, ax: Axes | None = None
) -> Axes:
    """A value against one axis: its median over the other axes, such as seeds, and their range.

    Args:
        values: As for `field_map`. It defaults to the metric if there is one, or else the loss.
        axis: The name of the horizontal axis. It defaults to the first.
    """
    axes = require_axes(grid)
    name = _validate_axis_name(axes, axis)
    if values is None:
        values = "metrics" if np.shape(grid.metrics) == np.shape(grid.status) else "loss"
    label, array = get_values(grid, values)
    x, indices = get_drawable_axis(name, axes[name])
    samples = np.moveaxis(array, list(axes).index(name), 0)[indices].reshape(x.size, -1)
    finite = np.ma.masked_invalid(samples)

    ax = get_axes(ax)
    others = ", ".join(other for other in axes if other != name).replace("$", r"\$")
    median = np.ma.median(finite, axis=1).filled(np.nan)
    ax.plot(x, median, ".-", color=BLUE, label=f"median over {others}" if others else None)
    if others:
        low, high = (bound(axis=1).filled(np.nan) for bound in (finite.min, finite.max))
        ax.fill_between(x, low, high, color=BLUE, alpha=0.2, linewidth=0, label="range")
    if (has_failure := ~np.isfinite(samples).all(axis=1)).any():
        style: dict[str, Any] = {"color": VERMILION, "transform": ax.get_xaxis_transform()}
        ax.plot(x[has_failure], np.full(has_failure.sum(), 0.97), "x", label="not finite", **style)
    ax.set_xscale(choose_scale(x))
    _set_value_axis(ax, samples, _get_ceiling(grid, label))
    ax.set_xlabel(name, parse_math=False)
    ax.set_ylabel(label, parse_math=False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax


def loss_curves(result: Any, *, axis: str | None = None, ax: Axes | None = None) -> Axes:
    """The recorded loss of a run, or of each run of a sweep, against the step.

    Args:
        result: What `descend`, `solve` or `sweep` returned when given `record_every`.
        axis: The name of the axis that sets the colour. It defaults to the first.
    """
    if getattr(result, "history", None) is None:
        raise ValueError("result has no history: pass record_every to descend, solve or sweep")
    losses = np.asarray(result.history.loss, float)
    curves = losses.reshape(-1, losses.shape[-1])
    steps = np.asarray(result.history.step).reshape(curves.shape)[0]
    colors: Any = [BLUE] * len(curves)

    ax = get_axes(ax)
    if axes := getattr(result, "axes", None):
        name = _validate_axis_name(axes, axis)
        values = np.asarray(axes[name], float)
        norm = LogNorm() if choose_scale(np.unique(values)) == "log" else Normalize()
        shades = ScalarMappable(norm, "viridis")
        positions = np.unravel_index(np.arange(len(curves)), losses.shape[:-1])
        colors = shades.to_rgba(values)[positions[list(axes).index(name)]]
        ax.figure.colorbar(shades, ax=ax).set_label(name, parse_math=False)
    for index in np.unique(np.linspace(0, len(curves) - 1, _MAX_CURVES).astype(int)):
        ax.plot(steps, np.clip(curves[index], -1e200, 1e200), color=colors[index], linewidth=1)
    _set_value_axis(ax, curves, _compute_ceiling(curves[:, 0]))
    ax.set(xlabel="step", ylabel="loss")
    return ax


def learning_rate_search(search: LearningRateSearch, *, ax: Axes | None = None) -> Axes:
    """The runs of `find_learning_rate`, with its best and its largest stable rate."""
    if not isinstance(search, LearningRateSearch):
        raise TypeError(f"search must be the result of find_learning_rate, got {type(search)}")
    ax = rate_curve(search.runs, ax=ax)
    ax.set_xscale("log")
    if not math.isnan(search.best):
        ax.axvline(search.best, color="black", label=f"best, {search.best:.3g}")
        label = f"largest stable, {search.largest_stable:.3g}"
        ax.axvline(search.largest_stable, color="black", linestyle="--", label=label)
        ax.legend()
    return ax


def _validate_axis_name(axes: Any, name: str | None) -> str:
    if name is not None and name not in axes:
        raise ValueError(f"axis must be one of {list(axes)}, got {name!r}")
    return next(iter(axes)) if name is None else name


def _get_ceiling(grid: Solution, label: str) -> float:
    has_start = label == "loss" and grid.initial_loss is not None
    return _compute_ceiling(np.asarray(grid.initial_loss, float)) if has_start else math.inf


def _compute_ceiling(initial_losses: np.ndarray) -> float:
    """A run that blows up would squeeze all others into one colour or one line."""
    return 2 * np.abs(initial_losses[np.isfinite(initial_losses)]).max(initial=0) or math.inf


def _choose_norm(array: np.ndarray, ceiling: float) -> Normalize:
    shown = array[np.isfinite(array) & (array <= ceiling)]
    if not shown.size:
        return Normalize(0, 1)
    low, high = shown.min(), shown.max()
    return LogNorm(low, high) if 0 < 10 * low < high else Normalize(low, high)


def _set_value_axis(ax: Axes, array: np.ndarray, ceiling: float) -> None:
    norm = _choose_norm(array, ceiling)
    assert norm.vmin is not None and norm.vmax is not None
    if isinstance(norm, LogNorm):
        ax.set(ylim=(norm.vmin / 1.5, norm.vmax * 1.5), yscale="log")
    elif norm.vmin < norm.vmax:
        margin = 0.08 * (norm.vmax - norm.vmin)
        ax.set_ylim(norm.vmin - margin, norm.vmax + margin)
