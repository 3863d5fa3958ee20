"""Pictures of runs and sweeps. Each function draws on `ax`, or on a new figure, and returns it."""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ImportError(
        'plots need matplotlib: in the project\'s directory, run pip install ".[plot]"'
    )

from ._maps import rate_limits, regime_map
from ._runs import cobweb, error, orbit_diagram
from ._studies import field_map, learning_rate_search, loss_curves, rate_curve

__all__ = [
    "cobweb",
    "error",
    "field_map",
    "learning_rate_search",
    "loss_curves",
    "orbit_diagram",
    "rate_curve",
    "rate_limits",
    "regime_map",
]
