"""What the pictures share. The colours are Okabe and Ito's, safe for colour-blind readers."""

import numpy as np
from matplotlib.axes import Axes

BLUE, ORANGE, VERMILION, YELLOW, PURPLE = "#0072B2", "#E69F00", "#D55E00", "#F0E442", "#CC79A7"
GREEN, GREY = "#009E73", "#999999"


def get_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Only now, since it picks a window system.

    return pyplot.subplots(layout="constrained")[1]


def choose_scale(values: np.ndarray) -> str:
    """Whether sorted values are spaced more evenly on a linear or on a logarithmic axis."""
    if values.size < 3 or values[0] <= 0:
        return "linear"
    linear, logarithmic = (np.std(np.diff(x)) / np.ptp(x) for x in (values, np.log(values)))
    return "log" if logarithmic < linear else "linear"
