"""The bad-input policy.

A wrong type, shape or option raises. A value out of range raises if it is concrete, and becomes
NaN if it is traced. Concrete values are checked in NumPy, which needs no compilation.
"""

import numbers
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .dtypes import ENABLE_X64_ADVICE, PyTree, get_epsilon, get_float_limits, get_working_dtype

MAX_COUNT = 2**31 - 1  # Counters are int32, the widest integer that JAX has by default.


class Range(NamedTuple):
    description: str
    contains: Callable[[Any], Any]


FINITE = Range("finite", lambda x: abs(x) < np.inf)
POSITIVE = Range("positive and finite", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Range("non-negative and finite", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Range("strictly between 0 and 1", lambda x: (x > 0) & (x < 1))
LABEL = Range("between 0 and 1", lambda x: (x >= 0) & (x <= 1))


def format_value(value: Any) -> str:
    """A value for an error message: short, and on one line."""
    return textwrap.shorten(repr(value)[:500], 80, placeholder=" ...")


def format_overflow(name: str, dtype: np.dtype) -> str:
    if dtype == np.float64:
        return f"{name} is beyond the range of float64"
    return f"{name} does not fit in {dtype.name} ({ENABLE_X64_ADVICE} and pass float64 values)"


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def nan_unless(is_valid: Any, value: Any) -> Any:
    # A product, so that the derivatives are NaN too: those of `where` would be zero.
    if is_valid is True:
        return value
    return value * jnp.where(is_valid, 1, jnp.nan).astype(value.dtype)


def require_all(condition: Any, values: Any, message: str) -> None:
    """Raise `ValueError` with the first of the concrete `values` for which `condition` is false."""
    if condition is not np.True_ and not condition.all():
        index = np.unravel_index(np.argmin(condition), np.shape(condition))
        location = f" at index {', '.join(map(str, index))}" if index else ""
        raise ValueError(f"{message}, got {values[index]}{location}")


def require_representable(name: str, array: np.ndarray) -> np.ndarray:
    """Refuse integers that JAX would silently wrap around to 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and dtype != array.dtype:
        message = f"{name} does not fit in {dtype.name} ({ENABLE_X64_ADVICE})"
        require_all(array == array.astype(dtype), array, message)
    return array


def convert_to_real(name: str, value: Any) -> Any:
    """Return `value` as a floating array. Host data stays on the host, at its own precision."""
    if isinstance(value, float):
        return np.float64(value)
    try:
        if isinstance(value, jax.Array):
            array: Any = value
        else:
            array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        if jnp.issubdtype(array.dtype, jnp.floating):
            return array
        # Objects are what NumPy makes of huge integers and of data frames with mixed columns.
        if value is not None and isinstance(array.dtype, np.dtype) and array.dtype.kind in "biuO":
            return array.astype(float)
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"{name} must be a real number or an array of them, got {format_value(value)}")


def check_range(name: str, value: Any, allowed: Range, dtype: Any = None) -> tuple[Any, Any]:
    """Return `value` in `dtype`, and where it is in range: plain `True` if it is concrete."""
    if isinstance(value, float):
        # Plain floats are most of an eager call, and NumPy would take longer than the descent.
        dtype = jax.dtypes.canonicalize_dtype(np.float64 if dtype is None else dtype)
        limits = get_float_limits(dtype)
        if allowed.contains(value) and (value == 0 or limits.tiny <= abs(value) <= limits.max):
            return dtype.type(value), True
    array = convert_to_real(name, value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype)
    if isinstance(array, jax.Array) and (is_traced(array) or not array.is_fully_addressable):
        array = array.astype(dtype)
        return array, allowed.contains(array)

    original = np.asarray(array)
    with np.errstate(over="ignore", invalid="ignore"):
        require_all(allowed.contains(original), original, f"{name} must be {allowed.description}")
        converted = original.astype(dtype, copy=False)
        if not allowed.contains(0.0):  # XLA flushes subnormal numbers to zero.
            flushed = np.where(abs(converted) < get_float_limits(dtype).tiny, 0, converted)
            require_all(allowed.contains(flushed), original, format_overflow(name, dtype))
        elif converted is not original:
            require_all(allowed.contains(converted), original, format_overflow(name, dtype))
    # A weakly typed array would compile apart from a strongly typed one.
    if array.dtype == dtype and not getattr(array, "weak_type", False):
        return array, True
    is_sharded = isinstance(array, jax.Array) and len(array.devices()) > 1
    return (array.astype(dtype) if is_sharded else converted), True


def validate_range(name: str, value: Any, allowed: Range, dtype: Any = None) -> Any:
    """Return `value` in `dtype`, with NaN where it is traced and out of range."""
    value, is_valid = check_range(name, value, allowed, dtype)
    return nan_unless(is_valid, value)


def validate_shape(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape != shape:
        expected = f"have shape {shape}" if shape else "be a single number (for many, use jax.vmap)"
        raise ValueError(f"{name} must {expected}, got shape {array.shape}")
    return array


def validate_count(name: str, value: Any, *, minimum: int = 0, maximum: int = MAX_COUNT) -> int:
    """Return a concrete integer, which may be written as a float such as 1e6."""
    if type(value) is int and minimum <= value <= maximum:
        return value
    if is_traced(value):
        raise TypeError(f"{name} must be a Python integer, got a traced value: make it static")
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {format_value(value)}")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum:,}, got {format_value(value)}")
    return int(value)


def validate_traceable_count(name: str, value: Any, *, minimum: int = 0) -> Any:
    """Like `validate_count`, for one that may be traced. Then it is -1 if it is out of range."""
    if not isinstance(value, jax.core.Tracer):
        return np.int32(validate_count(name, value, minimum=minimum))
    value = validate_shape(name, jnp.asarray(value), ())
    integer = value.astype(jnp.int32)
    return jnp.where((integer >= minimum) & (integer.astype(value.dtype) == value), integer, -1)


def validate_callable(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {format_value(value)}")
    return value


def validate_learning_rate(rate: Any, params: PyTree) -> PyTree:
    """Return positive rates, in a pytree prefix of `params`, never rounded below float32."""
    dtype = get_working_dtype(params)
    if rate is None or isinstance(rate, float):
        return validate_range("learning_rate", rate, POSITIVE, dtype)
    if isinstance(rate, list) and hasattr(params, "shape"):
        rates = validate_range("learning_rate", rate, POSITIVE, dtype)
    else:
        rates = jax.tree.map(lambda x: validate_range("learning_rate", x, POSITIVE, dtype), rate)
    validate_rate_structure(rates, params)
    return rates


def validate_rate_structure(rates: PyTree, params: PyTree) -> None:
    """Check that each rate is one number for a subtree, or an array like the leaf it covers."""
    structure: Any = jax.tree.structure(rates)
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError:
        raise ValueError(
            "learning_rate must be a number or a pytree prefix of params, "
            f"got {structure} for {jax.tree.structure(params)}"
        ) from None
    for rate, subtree in zip(jax.tree.leaves(rates), subtrees, strict=True):
        if rate.shape != getattr(subtree, "shape", None):
            validate_shape("learning_rate", rate, ())


def validate_tolerance(tol: Any, params: PyTree) -> Any:
    """Return `tol`, which defaults to the square root of the largest epsilon in `params`."""
    dtype = get_working_dtype(params)
    if tol is None:
        return dtype.type(get_epsilon(params) ** 0.5)
    return validate_shape("tol", validate_range("tol", tol, NON_NEGATIVE, dtype), ())
