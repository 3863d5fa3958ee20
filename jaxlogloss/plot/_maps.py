"""Pictures of sweeps."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, to_rgba
from matplotlib.patches import Rectangle

from .. import Solution, Status, Trend, learning_rates
from ._grid import get_drawable_axis, get_edges, require_axes
from ._style import GREEN, GREY, ORANGE, PURPLE, VERMILION, YELLOW, choose_scale, get_axes

_BLUES = ListedColormap(colormaps["Blues"](np.linspace(0.15, 0.95, 256)))
_CYCLES = [(2, 2, YELLOW), (3, 3, GREEN), (4, 4, ORANGE), (5, 8, VERMILION), (9, 64, "#6B2F00")]
_TRENDS = {
    Trend.DECREASING: ("slow", "#B8E2D0"),
    Trend.FLAT: ("plateau", "#DDDDDD"),
    Trend.OSCILLATING: ("chaotic or noisy", GREY),
    Trend.INCREASING: ("blowing up", "#4D3A5C"),
}
_OTHERS = {
    Status.STALLED: ("stalled", PURPLE),
    Status.DIVERGED: ("diverged", "black"),
    Status.INVALID: ("invalid", "white"),
}


def regime_map(grid: Solution, *, ax: Axes | None = None) -> Axes:
    """A sweep's verdicts: the steps to converge, the period of a cycle, or the loss's trend.

    Two axes give a map. One axis gives a band for each verdict, under a curve of the steps.
    """
    axes = require_axes(grid, 1, 2)
    coordinates, indices = zip(*(get_drawable_axis(*axis) for axis in axes.items()), strict=True)

    def select(field: Any) -> np.ndarray:
        return np.atleast_2d(np.asarray(field)[np.ix_(*indices)].T)

    status, steps, period = map(select, (grid.status, grid.steps, grid.period))
    is_map = len(axes) == 2

    converged = status == Status.CONVERGED
    counts = np.maximum(steps, 1)
    min_steps, max_steps = (
        (counts[converged].min(), counts[converged].max()) if converged.any() else (1, 1)
    )
    shades = ScalarMappable(LogNorm(min_steps, max(max_steps, 2 * min_steps)), _BLUES)
    colors = shades.to_rgba(counts)
    regions: list[tuple[Any, str, Any]] = [(converged, "converged", _BLUES(0.5 * is_map))]
    for low, high, color in _CYCLES:
        label = f"period {low}" if low == high else f"period {low} to {high}"
        regions.append(((low <= period) & (period <= high), label, color))
    is_unfinished = status == Status.MAX_STEPS
    if grid.trend is None:  # A result that was stored in format 1.
        regions.append((is_unfinished, "out of steps", GREY))
    else:
        trend = select(grid.trend)
        regions += [(is_unfinished & (trend == kind), *style) for kind, style in _TRENDS.items()]
    regions += [(status == kind, *style) for kind, style in _OTHERS.items()]

    ax = get_axes(ax)
    for where, label, color in regions:
        if where is not converged or not is_map:
            colors[where] = to_rgba(color)
        if where.any():  # An empty patch stands for the region in the legend.
            ax.add_artist(Rectangle((0, 0), 0, 0, facecolor=color, edgecolor=GREY, label=label))
    for letter, name, values in zip("xy", axes, coordinates, strict=False):
        ax.set(**{f"{letter}scale": choose_scale(values)})
        getattr(ax, f"set_{letter}label")(name, parse_math=False)
    if is_map:
        ax.pcolormesh(*map(get_edges, coordinates), colors, rasterized=True)
        if converged.any():
            ax.figure.colorbar(shades, ax=ax, label="steps to converge")
    else:
        (x,), limits = coordinates, (min_steps / 1.5, max_steps * 1.5)
        ax.set(yscale="log", ylim=limits, ylabel="steps to converge")
        ax.pcolormesh(get_edges(x), limits, colors, rasterized=True)
        ax.plot(x, np.where(converged, counts, np.nan)[0], ".-", color=_BLUES(1.0), markersize=4)
    _add_legend(ax)
    return ax


def rate_limits(loss_at: Callable[[Any], Any], values: Any, *, ax: Axes | None = None) -> Axes:
    """The four `learning_rates` of `loss_at(value)`, as curves over a map's horizontal axis."""
    rates = jax.vmap(lambda value: learning_rates(loss_at(value)))(np.asarray(values, float))
    ax = get_axes(ax)
    ax.autoscale(not ax.has_data())
    halo = [patheffects.withStroke(linewidth=2.6, foreground="white")]
    for curve, style, label in [
        (rates.safe, ":", "safe, 1/B"),
        (rates.safe_limit, "-.", "safe limit, 2/B"),
        (rates.optimal, "--", "optimal, 1/h"),
        (rates.limit, "-", "limit, 2/h"),
    ]:
        ax.plot(values, curve, style, color="black", linewidth=1.2, path_effects=halo, label=label)
    _add_legend(ax)
    return ax


def _add_legend(ax: Axes) -> None:
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize="small")
