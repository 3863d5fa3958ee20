"""From cheap signals to a requested check, and from a check's evidence to a status.

Nothing here evaluates the loss.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .cycle import MAX_PERIOD, get_return_threshold
from .minimum import MinimumEvidence
from .status import RUNNING, Diagnosis, Status

_PLAUSIBLE_DISTANCE = 16  # In tolerances. Beyond it, a run has plainly not converged.


class CheckTrigger(enum.IntEnum):
    """Why stepping pauses. If several apply, the last one counts."""

    NONE = 0
    RETURNED = 1  # The iterate is back at the anchor, an earlier iterate.
    NEAR = 2  # A minimiser may be within the tolerance.
    STUCK = 3  # The step changes neither the parameters nor the optimizer's state.
    DIVERGED = 4


class Check(enum.IntEnum):
    """The checks that cost Hessian products."""

    NONE = 0
    CYCLE = 1
    MINIMUM = 2


class Signals(NamedTuple):
    """What is known of an iterate once its step is computed. Lengths are largest coordinates."""

    step_length: Array
    distance_estimate: Array  # To a minimiser. It only decides when to check.
    anchor_gap: Array
    is_stuck: Array
    is_diverged: Array


class Verdict(NamedTuple):
    """A run has ended once `status` is not `RUNNING` and no check is pending."""

    status: Array
    pending_check: Array
    diagnosis: Array
    period: Array
    error: Array
    condition: Array
    convergence_threshold: Array  # Pause when `distance_estimate` falls to this.
    return_threshold: Array  # Pause this many step lengths, or fewer, from the anchor.
    step_length: Array  # At the last pause, and -1 before the first.

    @property
    def is_stepping(self) -> Array:
        return (self.status == RUNNING) & (self.pending_check == Check.NONE.value)

    @property
    def is_finished(self) -> Array:
        return (self.status != RUNNING) & (self.pending_check == Check.NONE.value)


def init_verdict(is_valid: Array, threshold: Array, epsilon: float, diagnosis: int) -> Verdict:
    zero = jnp.zeros_like(threshold)
    return Verdict(
        status=_select_last(RUNNING, (Status.INVALID, ~is_valid)),
        pending_check=jnp.int32(Check.NONE),
        diagnosis=jnp.int32(diagnosis),
        period=jnp.int32(0),
        error=zero + jnp.inf,
        condition=zero + 1,
        convergence_threshold=threshold,
        return_threshold=zero + get_return_threshold(epsilon),
        step_length=zero - 1,
    )


def get_trigger(verdict: Verdict, signals: Signals, anchor_age: Array) -> Array:
    is_close = signals.anchor_gap <= verdict.return_threshold * signals.step_length
    is_period = (anchor_age > 1) & (anchor_age <= MAX_PERIOD) & (signals.step_length > 0)
    return _select_last(
        CheckTrigger.NONE,
        (CheckTrigger.RETURNED, is_close & is_period),
        (CheckTrigger.NEAR, signals.distance_estimate <= verdict.convergence_threshold),
        (CheckTrigger.STUCK, signals.is_stuck),
        (CheckTrigger.DIVERGED, signals.is_diverged),
    )


def apply_trigger(
    verdict: Verdict, trigger: Array, signals: Signals, is_out_of_steps: Array, tol: Array
) -> Verdict:
    """Set the status that holds unless a check overturns it, and request that check."""
    _, is_returned, is_near, is_stuck, is_diverged = (trigger == x.value for x in CheckTrigger)
    is_plausible = signals.distance_estimate <= _PLAUSIBLE_DISTANCE * tol
    # If this alarm is false, wait for a closer return.
    relative_gap = signals.anchor_gap / signals.step_length
    return verdict._replace(
        status=_select_last(
            RUNNING,
            (Status.MAX_STEPS, is_out_of_steps),
            (Status.STALLED, is_stuck),
            (Status.DIVERGED, is_diverged),
        ),
        pending_check=_select_last(
            Check.NONE,
            (Check.MINIMUM, is_near | is_stuck | (is_out_of_steps & is_plausible & ~is_diverged)),
            (Check.CYCLE, is_returned),
        ),
        error=jnp.full_like(verdict.error, jnp.inf),
        convergence_threshold=jnp.where(
            is_near, signals.distance_estimate, verdict.convergence_threshold
        ),
        return_threshold=jnp.where(is_returned, relative_gap / 4, verdict.return_threshold),
        step_length=signals.step_length,
    )


def apply_cycle_evidence(
    verdict: Verdict, period: Array, is_exact_return: Array, is_narrow: Array, tol: Array | None
) -> Verdict:
    """Classify a return to the anchor.

    Args:
        is_narrow: Whether the oscillation is so small that rounding could sustain it.
        tol: If given, a run that ends with short steps goes on to the minimum check.
    """
    is_jitter = is_exact_return & is_narrow & (period == 0)
    status = _select_last(verdict.status, (Status.STALLED, is_jitter), (Status.CYCLE, period > 0))
    needs_check: Any = False
    if tol is not None:
        needs_check = is_jitter | ((status != RUNNING) & (verdict.step_length <= 4 * tol))
    return verdict._replace(
        status=status,
        pending_check=_select_last(Check.NONE, (Check.MINIMUM, needs_check)),
        diagnosis=add_diagnosis(verdict.diagnosis, Diagnosis.JITTER, is_jitter),
        period=period,
        # An exact return would only repeat.
        return_threshold=jnp.where(is_exact_return, -1, verdict.return_threshold),
    )


def apply_minimum_evidence(
    verdict: Verdict, evidence: MinimumEvidence, tol: Array, epsilon: float
) -> Verdict:
    # A run that only passes close to a saddle may still leave it.
    is_at_rest = jnp.maximum(evidence.distance, verdict.step_length) <= epsilon * tol
    is_on_saddle = evidence.is_saddle & ((verdict.status == Status.MAX_STEPS.value) | is_at_rest)
    status = _select_last(
        verdict.status, (Status.STALLED, is_on_saddle), (Status.CONVERGED, evidence.is_minimum)
    )
    diagnosis = verdict.diagnosis
    for flag, applies in [
        (Diagnosis.SADDLE, evidence.is_saddle),
        (Diagnosis.FLAT, evidence.is_flat),
        (Diagnosis.NO_MINIMUM, evidence.is_tail),
    ]:
        diagnosis = add_diagnosis(diagnosis, flag, applies & (status != RUNNING))

    # After a false alarm, wait until the run is as much closer as it has to be. Curvature changes
    # on the way, so check again after a factor of 64 at most.
    shortfall = jnp.where(evidence.is_saddle, 0, tol / evidence.distance)
    threshold = verdict.convergence_threshold * jnp.fmin(jnp.fmax(shortfall, 1 / 64), 0.99)
    threshold = jnp.where(threshold < verdict.convergence_threshold, threshold, -1)
    was_requested = verdict.pending_check == Check.MINIMUM.value
    is_over = was_requested | evidence.is_minimum
    return verdict._replace(
        status=status,
        pending_check=_select_last(verdict.pending_check, (Check.NONE, is_over)),
        diagnosis=diagnosis,
        period=jnp.where(evidence.is_minimum, 0, verdict.period),
        error=jnp.where(evidence.is_saddle, jnp.inf, evidence.distance),
        condition=evidence.condition,
        convergence_threshold=jnp.where(was_requested, threshold, verdict.convergence_threshold),
    )


def add_diagnosis(diagnosis: Array, flag: Diagnosis, applies: Array) -> Array:
    return diagnosis | jnp.where(applies, jnp.int32(flag), jnp.int32(0))


def _select_last(default: Any, *choices: tuple[int, Any]) -> Array:
    """The last value whose condition holds."""
    result = jnp.asarray(default, jnp.int32)
    for value, condition in choices:
        result = jnp.where(condition, jnp.int32(value), result)
    return result
