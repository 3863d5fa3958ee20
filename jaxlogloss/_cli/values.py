"""Parsers for numbers, lists and ranges."""

import math
import re
from argparse import ArgumentTypeError
from decimal import Decimal

import numpy as np

_MAX_AXIS_LENGTH = 10**7
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
# No list has an item such as 000 or 05.
_LEADING_ZERO = re.compile(r".*,0\d.*")
_DECIMAL_COMMA = re.compile(r"0,\d[^,]*")


def parse_number(text: str) -> float:
    """Parse a decimal such as 0.3, a percentage such as 30%, or a fraction such as 1/3."""
    text = text.strip()
    if "," in text:
        raise _build_comma_error(text)
    try:
        if text.endswith("%"):
            return float(Decimal(text[:-1]) / 100)  # Rounds once, so 7.1% is exactly 0.071.
        numerator, slash, denominator = text.partition("/")
        return float(numerator) / float(denominator) if slash else float(text)
    except (ValueError, ArithmeticError):
        message = f"expected a number such as 0.3, 30% or 1/3, got {text!r}"
        raise ArgumentTypeError(message) from None


def parse_integer(text: str) -> int:
    text = text.strip()
    number = parse_number(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    if not number.is_integer():
        raise ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(number)


def parse_axis(text: str, *, is_positive: bool = False) -> float | np.ndarray:
    """Parse one number, a list A,B,C, or a range LOW:HIGH:COUNT with an optional :log.

    Args:
        is_positive: Whether 0 is invalid, so that 0,3 is more likely 0.3 than a list.
    """
    text = text.strip()
    if ":" in text:
        return _parse_range(text)
    if "," not in text:
        return parse_number(text)
    if _LEADING_ZERO.fullmatch(text) or (is_positive and _DECIMAL_COMMA.fullmatch(text)):
        raise _build_comma_error(text)
    return np.array([parse_number(item) for item in text.removesuffix(",").split(",")])


def _parse_range(text: str) -> np.ndarray:
    match text.lower().split(":"):
        case [first, last, length, *scale] if scale in ([], ["lin"], ["log"]):
            low, high, count = parse_number(first), parse_number(last), parse_integer(length)
        case _:
            raise ArgumentTypeError(f"expected LOW:HIGH:COUNT or LOW:HIGH:COUNT:log, got {text!r}")
    if not (1 <= count <= _MAX_AXIS_LENGTH and math.isfinite(high - low)):
        raise ArgumentTypeError(
            f"a range needs finite ends and 1 to {_MAX_AXIS_LENGTH:,} points, got {text!r}"
        )
    if scale != ["log"]:
        return np.linspace(low, high, count)
    if np.sign(low) * np.sign(high) <= 0:
        raise ArgumentTypeError(f"a log range cannot include 0, got {text!r}")
    return np.geomspace(low, high, count)


def _build_comma_error(text: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"the comma in {text!r} is ambiguous: write decimals with a point and without thousands "
        "separators; only sweep takes lists, such as 1,4,10"
    )
