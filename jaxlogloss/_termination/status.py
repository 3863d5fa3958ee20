"""The codes in which a run's outcome is reported."""

import enum

RUNNING = -1  # The status of a run that has no verdict yet.


class Status(enum.IntEnum):
    """How a run ended.

    Attributes:
        CONVERGED: `params` is within `tol` of a minimiser: largest coordinate, plus a few ulps.
        CYCLE: The parameters and the optimizer's state settled on an orbit of `period` points,
            from 2 to 64.
        STALLED: No later step can change the run, or it sits on a saddle or a maximum.
        DIVERGED: The parameters, the loss or the gradient became infinite or NaN, or the loss
            exceeded `max_loss`.
        MAX_STEPS: None of these within the budget. `trend` says what the loss was doing.
        INVALID: A traced input was out of range.
    """

    CONVERGED = 0
    CYCLE = 1
    STALLED = 2
    DIVERGED = 3
    MAX_STEPS = 4
    INVALID = 5


class Diagnosis(enum.IntFlag):
    """The bits of `Solution.diagnosis`, from which a printed solution takes its advice.

    Attributes:
        SADDLE: The run is at a stationary point, and a point nearby is lower.
        FLAT: The loss is flat there along some direction.
        NO_MINIMUM: The loss falls along a tail, as a classifier's does on separable data.
        JITTER: Rounding alone keeps the iterates oscillating.
        EXCEEDED_MAX_LOSS: The loss is finite, and above `max_loss`.
        AUTOMATIC_RATE: The run took its rate from the curvature.
        STOCHASTIC: The run used minibatches or dropout.
    """

    SADDLE = enum.auto()
    FLAT = enum.auto()
    NO_MINIMUM = enum.auto()
    JITTER = enum.auto()
    EXCEEDED_MAX_LOSS = enum.auto()
    AUTOMATIC_RATE = enum.auto()
    STOCHASTIC = enum.auto()
