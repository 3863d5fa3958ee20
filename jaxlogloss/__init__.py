"""Gradient descent with a constant learning rate, on JAX."""

from . import _interrupts  # noqa: F401 (first, so that the command handles Ctrl-C while JAX loads)
from ._analysis.convergence import Convergence, LearningRates, Regime, convergence, learning_rates
from ._analysis.logit_shift import logit_shift
from ._analysis.lyapunov import lyapunov_exponent
from ._analysis.stability import compute_stability_ratio
from ._analysis.step_prediction import predict_steps
from ._curvature.density import HessianDensity, estimate_hessian_density
from ._curvature.derivative import derivative
from ._curvature.eigenpairs import HessianEigenpairs, compute_hessian_eigenpairs
from ._curvature.sharpness import curvature_range, sharpness
from ._curvature.trace import HessianTrace, estimate_hessian_trace
from ._losses.binary import log_loss
from ._losses.dataset import DatasetLoss
from ._losses.regression import LogisticRegressionLoss, MultinomialRegressionLoss
from ._losses.scalar import LogLoss
from ._migration import register_pickle_names
from ._optimizers.constant_rate import constant_rate
from ._optimizers.curvature_rate import curvature_rate
from ._optimizers.line_search import CurvatureRateState
from ._optimizers.trackers import (
    TrackSharpnessState,
    TrackStabilityState,
    track_sharpness,
    track_stability,
)
from ._solver.descend import Descent, descend
from ._solver.metrics import History
from ._solver.solution import Solution
from ._solver.solve import solve
from ._sweep.api import sweep
from ._termination.status import Diagnosis, Status
from ._termination.trend import Trend
from ._tuning.rate_finder import LearningRateSearch, find_learning_rate

__all__ = [  # noqa: RUF022 (in the order of the reference)
    "log_loss",
    "LogLoss",
    "LogisticRegressionLoss",
    "MultinomialRegressionLoss",
    "DatasetLoss",
    "derivative",
    "sharpness",
    "curvature_range",
    "compute_hessian_eigenpairs",
    "HessianEigenpairs",
    "estimate_hessian_trace",
    "HessianTrace",
    "estimate_hessian_density",
    "HessianDensity",
    "learning_rates",
    "LearningRates",
    "convergence",
    "Convergence",
    "Regime",
    "predict_steps",
    "descend",
    "Descent",
    "solve",
    "Solution",
    "Status",
    "Trend",
    "Diagnosis",
    "History",
    "sweep",
    "lyapunov_exponent",
    "find_learning_rate",
    "LearningRateSearch",
    "logit_shift",
    "constant_rate",
    "curvature_rate",
    "CurvatureRateState",
    "track_sharpness",
    "TrackSharpnessState",
    "compute_stability_ratio",
    "track_stability",
    "TrackStabilityState",
]

register_pickle_names(__name__)
