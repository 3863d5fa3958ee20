"""The options that both commands share."""

import argparse
from collections.abc import Callable
from typing import Any

from .. import LogLoss
from .values import parse_integer, parse_number

RATE_NAMES = ("safe", "safe_limit", "optimal", "limit", "auto")


def add_termination_options(parser: argparse.ArgumentParser, tol: float, max_steps: int) -> None:
    parser.add_argument(
        "--tol",
        type=parse_number,
        default=tol,
        help="the distance from the optimum that counts as converged (default: %(default).2g)",
    )
    parser.add_argument(
        "--max-steps",
        type=parse_integer,
        default=max_steps,
        help="the maximum number of steps (default: %(default)s)",
    )


def add_learning_rate_option(
    parser: argparse.ArgumentParser, parse_numbers: Callable[[str], Any], form: str, default: str
) -> None:
    """Add an option whose value is one of `RATE_NAMES`, or the result of `parse_numbers`."""
    choices = f"{form} or one of {', '.join(RATE_NAMES)}"

    def parse_rate(text: str) -> Any:
        if (name := text.strip().lower().replace("-", "_").replace(" ", "_")) in RATE_NAMES:
            return name
        if name[:1].isalpha():
            raise argparse.ArgumentTypeError(f"expected {choices}, got {text!r}")
        return parse_numbers(text)

    parser.add_argument(
        "--learning-rate",
        "--lr",
        type=parse_rate,
        default=default,
        metavar="RATE",
        help=f"{choices}; auto takes each step's rate from the curvature (default: {default})",
    )


def build_loss(p: Any, logit: Any) -> LogLoss:
    return LogLoss(p) if logit is None else LogLoss.from_logit(logit)
