"""A solution in words, with advice that fits its run."""

import math
from typing import Any

import numpy as np

from .._termination.status import Diagnosis, Status
from .._termination.trend import Trend

_ILL_CONDITIONED = 100


def describe_grid(grid: Any) -> str:
    status = np.asarray(grid.status)
    over = f" over {' x '.join(grid.axes)}" if grid.axes else ""
    lines = [f"{' x '.join(map(str, status.shape))} runs{over}"]
    for code in Status:
        if count := np.count_nonzero(status == code.value):
            lines.append(f"  {code.name:<9} {count:>12,} {count / status.size:7.1%}")
    return "\n".join(lines)


def describe_run(solution: Any) -> str:
    status, steps = Status(int(solution.status)), int(solution.steps)
    if status is Status.INVALID:
        return (
            "INVALID: a traced input was out of range. "
            "Make the same call outside jit, vmap or sweep to see which."
        )
    diagnosis = Diagnosis(0 if solution.diagnosis is None else int(solution.diagnosis))
    explain = {
        Status.CONVERGED: _explain_convergence,
        Status.CYCLE: _explain_cycle,
        Status.STALLED: _explain_stall,
        Status.DIVERGED: _explain_divergence,
        Status.MAX_STEPS: _explain_max_steps,
    }[status]
    finding, advice = explain(solution, diagnosis)
    if Diagnosis.NO_MINIMUM in diagnosis:
        finding = "the loss falls along a tail on which there is no minimiser"
        advice = "For a classifier, this means that the classes are separable: add an L2 penalty."
    elif Diagnosis.SADDLE in diagnosis and status is not Status.CYCLE:
        finding = "this is a saddle or a maximum, and a point nearby is lower"
        advice = "Start from another point, such as a random one."
    elif _is_limited_by_conditioning(solution, status):
        advice = (
            "The problem is ill-conditioned (condition number at least "
            f"{float(solution.condition):.2g}), which slows every constant rate: try standardising "
            "the features."
        )
    start = "" if solution.initial_loss is None else f" from {float(solution.initial_loss):.6g}"
    return (
        f"{status.name} after {steps:,} step{'' if steps == 1 else 's'}: {finding}. "
        f"The loss went{start} to {float(solution.loss):.6g}. {advice.strip()}"
    ).strip()


def _is_limited_by_conditioning(solution: Any, status: Status) -> bool:
    is_slow = status is Status.STALLED or (
        (status is Status.MAX_STEPS and _get_trend(solution) in (Trend.DECREASING, Trend.FLAT))
        or (status is Status.CONVERGED and solution.steps > 10 * _ILL_CONDITIONED)
    )
    return is_slow and _ILL_CONDITIONED < float(solution.condition) < math.inf


def _get_trend(solution: Any) -> Trend | None:
    return None if solution.trend is None else Trend(int(solution.trend))


def _describe_distance(solution: Any) -> str:
    error = float(solution.error)
    return f", an estimated {error:.2g} from a minimiser" if math.isfinite(error) else ""


def _suggest_float64(solution: Any) -> str:
    return "" if solution.loss.dtype == np.float64 else " or use float64"


def _explain_convergence(solution: Any, diagnosis: Diagnosis) -> tuple[str, str]:
    finding = f"about {float(solution.error):.2g} from a minimiser"
    if Diagnosis.FLAT not in diagnosis:
        return finding, ""
    return (
        finding,
        "The loss is flat there in some directions, as with redundant or dead parameters.",
    )


def _explain_cycle(solution: Any, diagnosis: Diagnosis) -> tuple[str, str]:
    return f"the iterates repeat with period {int(solution.period)}", "Lower the learning rate."


def _explain_stall(solution: Any, diagnosis: Diagnosis) -> tuple[str, str]:
    distance, precision = _describe_distance(solution), _suggest_float64(solution)
    if Diagnosis.JITTER in diagnosis:
        return (
            f"rounding keeps the iterates oscillating{distance}",
            f"Lower the learning rate{precision}.",
        )
    if solution.initial_loss is not None and solution.loss > 2 * abs(solution.initial_loss):
        return (
            "the run overshot so far that rounding swallows the step back",
            "Lower the learning rate.",
        )
    if Diagnosis.AUTOMATIC_RATE in diagnosis:
        remedy = (
            f"Rescale the parameters, loosen tol{precision}."
            if precision
            else "Rescale the parameters or loosen tol."
        )
        return f"no step along the gradient lowers the loss by more than rounding{distance}", remedy
    if not distance:
        remedy = "Lower the learning rate" if solution.steps else "Start from another point"
        return (
            "the step is zero or lost to rounding, and no minimiser is in sight",
            f"{remedy}{precision}.",
        )
    return (
        f"rounding swallows the step{distance}",
        f"Raise the learning rate if it is stable{precision}.",
    )


def _explain_divergence(solution: Any, diagnosis: Diagnosis) -> tuple[str, str]:
    is_above = Diagnosis.EXCEEDED_MAX_LOSS in diagnosis
    finding = (
        "the loss exceeded max_loss"
        if is_above
        else "the parameters, loss or gradient became infinite or NaN"
    )
    if solution.steps == 0:
        return (
            finding,
            "Raise max_loss above the initial loss."
            if is_above
            else "Check that the loss and its gradient are finite at the start.",
        )
    is_falling = solution.initial_loss is not None and solution.loss < -abs(solution.initial_loss)
    if is_falling or Diagnosis.AUTOMATIC_RATE in diagnosis:
        return finding, "Check that the loss is bounded below, and that its gradient is finite."
    return finding, "Lower the learning rate."


def _explain_max_steps(solution: Any, diagnosis: Diagnosis) -> tuple[str, str]:
    distance, is_automatic = _describe_distance(solution), Diagnosis.AUTOMATIC_RATE in diagnosis
    if solution.steps == 0:
        return f"the budget allows no step{distance}", "Raise max_steps."
    trend = _get_trend(solution)
    if trend is Trend.OSCILLATING and Diagnosis.STOCHASTIC in diagnosis:
        remedy = (
            "Raise batch_size"
            if is_automatic
            else "Lower or decay the learning rate, or raise batch_size"
        )
        return "the loss fluctuates with the minibatches", f"{remedy}."
    if trend in (Trend.OSCILLATING, Trend.INCREASING):
        finding = "the loss is growing" if trend is Trend.INCREASING else "the loss oscillates"
        return (
            finding,
            "Give an optimizer with a decaying rate."
            if is_automatic
            else "Lower the learning rate.",
        )
    faster = "standardise the features, or pass optimizer=optax.lbfgs()"
    if trend is Trend.FLAT:
        remedy = (
            f"Loosen tol, {faster}."
            if is_automatic
            else "Loosen tol, or try more steps or another rate."
        )
        return f"the loss has stopped changing{distance}", remedy
    finding = "the loss is still falling" if trend is Trend.DECREASING else "the budget is used up"
    remedy = (
        f"Raise max_steps, {faster}."
        if is_automatic
        else "Raise max_steps, or tune the learning rate."
    )
    return finding + distance, remedy
