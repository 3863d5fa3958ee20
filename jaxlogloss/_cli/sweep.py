"""Sweep targets, learning rates and starts, with a verdict for every run."""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import LogLoss, Solution, learning_rates, sweep
from . import files, options, results
from .values import parse_axis

_MAX_PRINTED_ROWS = 40
_TINY = sys.float_info.min
_VALID_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "p": ("strictly between 0 and 1", lambda x: (x >= _TINY) & (x < 1)),
    "logit": ("between -708 and 708", lambda x: abs(x) < -math.log(_TINY)),
    "learning_rate": ("positive and finite", lambda x: (x >= _TINY) & (x < np.inf)),
    "start": ("finite", np.isfinite),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A RANGE is one number, a list A,B,C, LOW:HIGH:COUNT, or LOW:HIGH:COUNT:log. "
        "A number may be written as 0.3, 30% or 1/3."
    )
    parse_positive_axis: Callable[[str], Any] = partial(parse_axis, is_positive=True)
    target = parser.add_mutually_exclusive_group()
    for group, name, parse, default, description in [
        (target, "--p", parse_positive_axis, "0.01:0.99:256", "target probabilities"),
        (target, "--logit", parse_axis, None, "optima, instead of --p"),
        (parser, "--start", parse_axis, "0", "starts"),
    ]:
        text = f"{description} (default: {default})" if default else description
        group.add_argument(name, type=parse, default=default, metavar="RANGE", help=text)
    options.add_learning_rate_option(parser, parse_positive_axis, "a RANGE", "0.5:60:256:log")
    options.add_termination_options(parser, tol=1e-8, max_steps=2000)
    parser.add_argument(
        "--out",
        type=partial(files.parse_output_path, suffixes=(".npz", ".csv")),
        metavar="FILE",
        help="save the results as .npz or .csv",
    )
    parser.add_argument(
        "--plot", type=files.parse_image_path, metavar="FILE.png", help="draw the regime map"
    )
    parser.add_argument(
        "--checkpoint",
        type=files.parse_output_path,
        metavar="FILE",
        help="save progress to this file, and resume from it if it exists",
    )
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        default=sys.stderr.isatty(),
        help="show a progress bar (default: in a terminal)",
    )


def execute(arguments: argparse.Namespace) -> None:
    names = ("p" if arguments.logit is None else "logit", "learning_rate", "start")
    inputs = {name: getattr(arguments, name) for name in names}
    axes = {name: values for name, values in inputs.items() if np.ndim(values)}
    _validate_arguments(arguments, axes)
    warnings = _find_invalid_inputs(inputs)

    def build_problem(**point: Any) -> tuple[LogLoss, Any, Any]:
        values = inputs | point
        loss = options.build_loss(values.get("p"), values.get("logit"))
        return loss, values["start"], _resolve_rate(values["learning_rate"], loss)

    termination = {"tol": arguments.tol, "max_steps": arguments.max_steps}
    grid = sweep(
        build_problem,
        axes,
        checkpoint=arguments.checkpoint,
        progress=arguments.progress,
        **termination,
    )
    is_small = np.size(grid.status) <= _MAX_PRINTED_ROWS
    if isinstance(arguments.learning_rate, str) and (arguments.out or is_small):
        inputs |= _expand_named_rate(inputs, np.shape(grid.status))
    if arguments.out and arguments.out.suffix.lower() == ".csv":
        results.save_csv(grid, inputs, arguments.out)
    elif arguments.out:
        results.save_npz(grid, inputs | termination, arguments.out)
    if arguments.plot:
        _draw_map(grid, list(axes), arguments.plot)
    print(grid, *warnings, sep="\n")
    if is_small:
        print(f"\n{results.format_table(grid, inputs)}")


def _validate_arguments(arguments: argparse.Namespace, axes: dict[str, Any]) -> None:
    if not axes:
        raise ValueError("every option is one number: give a range, or use jaxlogloss run")
    if arguments.plot and len(axes) > 2:
        raise ValueError(f"--plot needs one or two ranges, got {len(axes)}: {', '.join(axes)}")
    outputs = [path.resolve() for path in (arguments.out, arguments.plot) if path]
    if arguments.checkpoint and arguments.checkpoint.resolve() in outputs:
        raise ValueError(f"--checkpoint needs a file of its own, got {arguments.checkpoint}")


def _find_invalid_inputs(inputs: dict[str, Any]) -> list[str]:
    """Return the reason for each partly invalid axis. Raise if no run would be valid."""
    reasons = []
    for name, values in inputs.items():
        if isinstance(values, str):
            continue
        values, (description, contains) = np.atleast_1d(values), _VALID_RANGES[name]
        invalid = values[~contains(values)]
        if not invalid.size:
            continue
        reason = f"--{name.replace('_', '-')} must be {description}, got {invalid[0]}"
        if invalid.size > 1:
            reason += f" and {invalid.size - 1:,} more"
        if name == "p" and np.any((invalid > 1) & (invalid < 100)):
            reason += " (write a percentage as 30%)"
        if invalid.size == values.size:
            raise ValueError(f"every run would be INVALID: {reason}")
        reasons.append(f"INVALID runs: {reason}")
    return reasons


def _resolve_rate(rate: Any, loss: LogLoss) -> Any:
    if not isinstance(rate, str):
        return rate
    return None if rate == "auto" else getattr(learning_rates(loss), rate)


def _expand_named_rate(inputs: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The name of the rate, and its value in each run: NaN for auto."""
    name, is_p = inputs["learning_rate"], "p" in inputs

    def compute_rate(target: Any) -> Any:
        rate = _resolve_rate(name, LogLoss(target) if is_p else LogLoss.from_logit(target))
        return np.nan if rate is None else rate

    rates = jax.jit(jax.vmap(compute_rate))(np.atleast_1d(inputs["p" if is_p else "logit"]))
    rates = np.asarray(rates).reshape(-1, *[1] * (len(shape) - 1))  # The target's axis is first.
    return {"learning_rate": np.broadcast_to(rates, shape), "learning_rate_name": name}


def _draw_map(grid: Solution, axis_names: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    from .. import plot

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    ax = plot.regime_map(grid, ax=figure.subplots())
    if axis_names[1:] == ["learning_rate"]:
        target = axis_names[0]
        values = np.linspace(*ax.get_xlim(), 2001)
        values = values[_VALID_RANGES[target][1](values)]
        plot.rate_limits(LogLoss if target == "p" else LogLoss.from_logit, values, ax=ax)
    files.save_figure(figure, path)
