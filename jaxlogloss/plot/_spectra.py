"""Plots of the Hessian's spectrum."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .. import HessianDensity
from ._style import BLUE, get_axes

_POINT_COUNT = 2000
_MIN_WEIGHT = 1e-10  # Nodes with less weight than this come from rounding.


def hessian_density(
    density: HessianDensity, *, bandwidth: Any = None, ax: Axes | None = None
) -> Axes:
    """The result of `estimate_hessian_density`, smoothed, on a logarithmic density axis.

    Args:
        bandwidth: The standard deviation of the Gaussian kernel. It defaults to 1% of the range.
    """
    if not isinstance(density, HessianDensity):
        raise TypeError(
            "density must be the result of estimate_hessian_density, "
            f"got a {type(density).__name__}"
        )
    nodes, weights = (np.asarray(x, float) for x in (density.eigenvalues, density.weights))
    if nodes.ndim != 1:
        raise ValueError(f"density must describe one Hessian, got a batch of {nodes.shape[:-1]}")
    if not np.isfinite(nodes + weights).all():
        raise ValueError("density must be finite: the Hessian has a NaN or infinite entry")
    if bandwidth is None:
        magnitude = abs(nodes).max() or 1
        is_one_value = np.ptp(nodes) < 1e-4 * magnitude
        bandwidth = (magnitude if is_one_value else np.ptp(nodes)) / 100
    elif not 0 < bandwidth < math.inf:
        raise ValueError(f"bandwidth must be positive and finite, got {bandwidth}")

    # Points on each kernel keep a narrow one from falling between the evenly spaced points.
    points = np.linspace(nodes.min() - 5 * bandwidth, nodes.max() + 5 * bandwidth, _POINT_COUNT)
    if points[1] - points[0] > bandwidth:
        points = np.union1d(points, nodes[:, None] + bandwidth * np.arange(-6, 7))
    kernel_height = 1 / (bandwidth * math.sqrt(2 * math.pi))
    curve = np.array([weights @ np.exp(-(((x - nodes) / bandwidth) ** 2) / 2) for x in points])
    lowest_peak = max(np.interp(nodes[weights > _MIN_WEIGHT], points, curve).min(), _MIN_WEIGHT)
    bottom, curve = kernel_height * lowest_peak / 10, kernel_height * curve

    ax = get_axes(ax)
    ax.plot(points, curve, color=BLUE)
    ax.fill_between(points, bottom, np.maximum(curve, bottom), color=BLUE, alpha=0.2, linewidth=0)
    ax.set(xlabel="Hessian eigenvalue", ylabel="density", yscale="log")
    ax.set_ylim(bottom, 2 * curve.max())
    return ax
