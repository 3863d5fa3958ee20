"""Pictures of the iterates."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .. import Regime, convergence, descend, lyapunov_exponent
from ._style import BLUE, GREY, VERMILION, choose_scale, get_axes

_LARGEST_DRAWN = 1e200  # Matplotlib's logarithmic ticks overflow not far beyond it.


def error(
    loss: Callable[..., Any],
    params: Any,
    learning_rate: Any,
    *,
    steps: int = 30,
    optimum: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The distance from the optimum at each step, beside the decay that `convergence` predicts."""
    theory = convergence(loss, learning_rate, optimum)
    path = descend(loss, params, learning_rate, steps=steps, save_every=1).path
    target = loss.optimum if optimum is None else optimum  # type: ignore[attr-defined]
    gaps = jax.tree.map(lambda rows, x: np.asarray(rows) - np.asarray(x), path, target)
    coordinates = np.hstack([gap.reshape(len(gap), -1) for gap in jax.tree.leaves(gaps)])
    errors = np.abs(coordinates, dtype=float).max(axis=1)
    drawn = (errors > 1 / _LARGEST_DRAWN) & (errors < _LARGEST_DRAWN)

    ax = get_axes(ax)
    measured = "measured" if np.all(errors < _LARGEST_DRAWN) else "measured, where below 1e200"
    ax.plot(np.where(drawn, errors, np.nan), ".-", color=BLUE, label=measured)
    regime, order, rate = Regime(int(theory.regime)), float(theory.order), float(theory.rate)
    if regime in (Regime.LINEAR, Regime.SUPERLINEAR) and rate > 0:
        label = f"predicted: order {order:g}, rate {rate:.3g}"
        ax.plot(_predict_errors(errors, order, rate), "--", color=VERMILION, label=label)
    if drawn.any():
        ax.set_yscale("log")
    ax.set(xlabel="step", ylabel="distance from the optimum")
    ax.set_title(f"{regime.name.capitalize()} near the optimum")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


def _predict_errors(errors: np.ndarray, order: float, rate: float) -> np.ndarray:
    """The theory is local, so it starts from the first iterate that is near the optimum."""
    predicted = np.full(errors.size, np.nan)
    near = np.flatnonzero(errors < 0.5)
    floor = errors[errors > 0].min(initial=np.inf) / 100
    if near.size:
        value = errors[near[0]]
        for index in range(near[0], errors.size):
            if not floor < value < 1:
                break
            predicted[index], value = value, rate * value**order
    return predicted


def cobweb(
    loss: Callable[..., Any],
    params: Any,
    learning_rate: Any,
    *,
    steps: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """The iterates of one variable, bouncing between the update map and the diagonal."""
    path = _require_one_variable(
        descend(loss, params, learning_rate, steps=steps, save_every=1).path, 1
    )
    path = path[np.isfinite(path)]
    margin = 0.15 * (np.ptp(path) or max(1, abs(path[0])))
    xs = np.linspace(path.min() - margin, path.max() + margin, 400)
    starts = xs.reshape(xs.shape + np.shape(params))
    updated = jax.vmap(lambda x: descend(loss, x, learning_rate, steps=1).params)(starts)

    ax = get_axes(ax)
    ax.plot(xs, xs, color=GREY, label="no change")
    ax.plot(xs, updated, color=BLUE, label="update map")
    corners = np.repeat(path, 2)
    ax.plot(corners[:-1], corners[1:], color=VERMILION, linewidth=1, label="iterates")
    ax.plot(path[0], path[0], "o", color=VERMILION, label="start")
    ax.set(xlabel="x", ylabel="next x", title="Cobweb diagram")
    ax.legend()
    return ax


def orbit_diagram(
    loss: Callable[..., Any],
    params: Any,
    learning_rates: Any,
    *,
    steps: int = 1000,
    keep: int = 128,
    ax: Axes | None = None,
) -> Axes:
    """The `keep` iterates that follow `steps` steps at each rate, and the Lyapunov exponent."""
    rates = np.unique(np.asarray(learning_rates, float))
    if not rates.size or not np.all((rates > 0) & (rates < np.inf)):
        raise ValueError(f"learning_rates must be positive and finite, got {rates}")

    def compute_orbit(rate: Any) -> tuple[Any, Any]:
        settled = descend(loss, params, rate, steps=steps).params
        path = descend(loss, settled, rate, steps=keep, save_every=1).path
        return path, lyapunov_exponent(loss, settled, rate, steps=max(steps, 1), burn_in=0)

    paths, exponents = jax.jit(jax.vmap(compute_orbit))(rates)
    points = _require_one_variable(paths, 2)

    ax = get_axes(ax)
    dots: dict[str, Any] = {
        "markersize": 0.5,
        "markeredgewidth": 0,
        "alpha": 0.6,
        "rasterized": True,
    }
    ax.plot(np.repeat(rates, keep + 1), points.ravel(), "o", color=BLUE, **dots)
    ax.set(xlabel="learning rate", xscale=choose_scale(rates), title="Orbit diagram")
    ax.set_ylabel("x in the long run", color=BLUE)
    # Keep the lowest third for the exponent, so that the two do not cover each other.
    low, high = ax.get_ylim()
    ax.set_ylim(low - (high - low) / 2, high)
    twin = ax.twinx()
    twin.axhline(0, color=GREY, linewidth=0.8)
    twin.plot(rates, exponents, color=VERMILION, linewidth=0.8)
    twin.set(ylim=(-2, 7), yticks=[-2, -1, 0, 1])
    twin.set_ylabel("Lyapunov exponent", color=VERMILION, loc="bottom")
    return ax


def _require_one_variable(path: Any, dimensions: int) -> np.ndarray:
    if not isinstance(path, jax.Array) or np.prod(path.shape[dimensions:]) != 1:
        raise ValueError("params must be one number for this picture, got several")
    return np.asarray(path, float).reshape(path.shape[:dimensions])
