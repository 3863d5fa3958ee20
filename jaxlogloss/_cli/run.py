"""Run one descent, and compare it with the theory."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import jax

from .. import LogLoss, Regime, Status, convergence, learning_rates, predict_steps, solve
from . import files, options
from .values import parse_number

_ITERATE_COUNT = 5
_MEASURED_STEP_COUNT = 20
_MAX_STEPS_LIMIT = 2**31 - 1
_UNFINISHED = (Status.STALLED.name, Status.MAX_STEPS.name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A number may be written as 0.3, 30% or 1/3."
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--p", type=parse_number, help="the target probability, between 0 and 1")
    target.add_argument("--logit", type=parse_number, help="the optimum, for a p near 0 or 1")
    options.add_learning_rate_option(parser, parse_number, "a number", default="safe")
    parser.add_argument("--start", type=parse_number, default=0.0, help="the first x (default: 0)")
    options.add_termination_options(parser, tol=2.0**-26, max_steps=10_000)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--plot",
        type=files.parse_image_path,
        metavar="FILE.png",
        help="draw the error and the cobweb diagram",
    )


def execute(arguments: argparse.Namespace) -> None:
    if arguments.plot and arguments.learning_rate == "auto":
        raise ValueError("--plot draws a constant learning rate, so it cannot be used with auto")
    loss = options.build_loss(arguments.p, arguments.logit)
    limits = {name: float(rate) for name, rate in vars(learning_rates(loss)).items()}
    rate: Any = {**limits, "auto": None}.get(arguments.learning_rate, arguments.learning_rate)
    report = _build_report(loss, rate, arguments)
    report["learning_rates"] = limits
    if report["status"] == Status.MAX_STEPS.name and rate is not None:
        report["verdict"] = _explain_max_steps(report, arguments.tol)
    if arguments.plot:
        _draw_run(loss, arguments.start, rate, report["steps"], arguments.plot)
    print(json.dumps(_replace_non_finite(report)) if arguments.json else _format_report(report))


def _build_report(loss: LogLoss, rate: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    def advance(x: float, step_count: int) -> float:
        # `solve` is compiled already, and `descend` would be one more program.
        return float(solve(loss, x, rate, tol=arguments.tol, max_steps=step_count).params)

    start, optimum = arguments.start, float(loss.optimum)
    solution = solve(loss, start, rate, tol=arguments.tol, max_steps=arguments.max_steps)
    solution = jax.device_get(solution)  # Each operation on a JAX array would compile.
    status, steps = Status(int(solution.status)), int(solution.steps)
    report: dict[str, Any] = {
        "status": status.name,
        "verdict": str(solution),
        "params": float(solution.params),
        "steps": steps,
        "loss": float(solution.loss),
        "period": int(solution.period),
        "p": float(loss.p),
        "optimum": optimum,
        "distance": abs(float(solution.params) - optimum),
        "learning_rate": rate,
        "iterates": [advance(start, count) for count in range(min(steps, _ITERATE_COUNT) + 1)],
        **dict.fromkeys(("regime", "order", "predicted_rate", "measured_rate", "predicted_steps")),
    }
    if rate is None:
        return report

    theory = convergence(loss, rate)
    regime, order = Regime(int(theory.regime)), float(theory.order)
    report |= {"regime": regime.name, "order": order, "predicted_rate": float(theory.rate)}
    if arguments.json or status.name in _UNFINISHED:  # Otherwise it is not printed.
        report["predicted_steps"] = float(predict_steps(loss, start, rate, tol=arguments.tol))
    if status in (Status.CONVERGED, Status.MAX_STEPS) and regime != Regime.UNSTABLE:
        # Measure on the last step whose error is far above rounding.
        x = advance(start, max(0, steps - _MEASURED_STEP_COUNT))
        for _ in range(min(steps, _MEASURED_STEP_COUNT)):
            previous_error, x = abs(x - optimum), advance(x, 1)
            if abs(x - optimum) > 1e-12 * max(1, abs(optimum)) and 0 < previous_error < 1e40:
                report["measured_rate"] = abs(x - optimum) / previous_error**order
    return report


def _explain_max_steps(report: dict[str, Any], tol: float) -> str:
    """The advice for this loss, whose theory knows more than a `Solution` does."""
    limit, predicted_steps = report["learning_rates"]["limit"], report["predicted_steps"]
    if report["regime"] == Regime.UNSTABLE.name:
        advice = f"the optimum repels at this rate. Lower the learning rate below {limit:.6g}."
    elif tol == 0:
        advice = "no run converges with a tolerance of 0. Raise --tol."
    elif predicted_steps <= report["steps"]:
        advice = "rounding keeps the run from converging. Raise --tol."
    elif predicted_steps <= _MAX_STEPS_LIMIT:
        advice = "the run needs more steps. Raise --max-steps, or use --learning-rate auto."
    else:
        advice = "the run needs more steps than --max-steps allows. Use --learning-rate auto."
    return f"MAX_STEPS after {report['steps']:,} step{'s' * (report['steps'] != 1)}: {advice}"


def _format_report(report: dict[str, Any]) -> str:
    rate, limits = report["learning_rate"], report["learning_rates"]
    rows = {
        "Result": f"x = {report['params']:.10g}, which is {report['distance']:.2g} "
        f"from the optimum {report['optimum']:.10g}",
        "First iterates": ", ".join(f"{x:.8g}" for x in report["iterates"]),
        "Learning rate": "from the curvature" if rate is None else f"{rate:.6g}",
        "Limits": ", ".join(f"{name.replace('_', ' ')} {x:.6g}" for name, x in limits.items()),
    }
    if report["regime"]:
        measured = report["measured_rate"]
        rows["Near optimum"] = (
            f"{report['regime'].lower()}, order {report['order']:g}: "
            f"predicted rate {report['predicted_rate']:.4g}, "
            + ("none measured" if measured is None else f"measured {measured:.4g}")
        )
        if report["status"] in _UNFINISHED:
            steps = report["predicted_steps"]
            estimate = f"about {steps:.3g} in exact arithmetic"
            rows["Predicted steps"] = estimate if steps < math.inf else "it never converges"
    return "\n".join(
        [report["verdict"], "", *(f"{name:<16} {text}" for name, text in rows.items())]
    )


def _replace_non_finite(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _draw_run(loss: LogLoss, start: float, rate: float, steps: int, path: Path) -> None:
    from matplotlib.figure import Figure

    from .. import plot

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.error(loss, start, rate, steps=min(max(steps, 3), 100_000), ax=left)
    plot.cobweb(loss, start, rate, steps=min(max(steps, 3), 100), ax=right)
    files.save_figure(figure, path)
