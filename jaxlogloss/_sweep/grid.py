"""A sweep's problem, traced once, and its axes."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.dtypes import ENABLE_X64_ADVICE, attach_rounding_errors, is_key
from .._core.tracing import StagedFunction, trace_function
from .._core.validation import convert_to_real, format_value, is_traced, require_representable
from .._optimizers.gain import is_optax_transformation
from .._solver.state import Problem, build_problem


class Axis(NamedTuple):
    values: Any
    rounding_errors: Any  # What the cast to float32 removed from each value, or `None`.


class Grid(NamedTuple):
    """A pytree whose leaves are the axes and all the data that the points share."""

    build: StagedFunction  # From one entry of each axis to a `Problem`.
    options: dict[str, Any]
    axes: list[Axis]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.values.size for axis in self.axes)

    @property
    def point_count(self) -> int:
        return math.prod(self.shape)

    def get_problem(self, index: Array) -> Problem:
        point = []
        for axis in reversed(self.axes):
            size = jnp.int32(axis.values.size)
            index, position = jax.lax.div(index, size), jax.lax.rem(index, size)
            point.append(jax.tree.map(lambda x, i=position: jnp.asarray(x)[i], axis))
        return self.build(self.options, point[::-1])


def validate_axes(problem: Callable[..., Any], axes: Any) -> OrderedDict[str, Any]:
    if not isinstance(axes, Mapping):
        raise TypeError(f"axes must map names to values, got {format_value(axes)}")
    if not axes:
        raise ValueError("axes must name at least one axis, got none")
    signature = inspect.signature(problem)
    try:
        signature.bind(**axes)
    except TypeError as error:
        raise ValueError(f"axes {list(axes)} do not match problem{signature}: {error}") from None
    # Unlike a dict, it keeps its order in a pytree.
    return OrderedDict((name, _validate_axis(f"axis {name!r}", x)) for name, x in axes.items())


def build_grid(
    problem: Callable[..., Any],
    axes: OrderedDict[str, Any],
    options: dict[str, Any],
    static_options: dict[str, Any],
) -> Grid:
    """Both kinds of options are for `build_problem`. New values of `options` never recompile."""

    def build(options: dict[str, Any], point: list[Axis]) -> Problem:
        with attach_rounding_errors(x for x in point if x.rounding_errors is not None):
            returned = problem(**{name: x.values for name, x in zip(axes, point, strict=True)})
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise TypeError(
                "problem must return (loss, params, learning_rate or optimizer), "
                f"got {format_value(returned)}"
            )
        loss, params, third = (*returned, None)[:3]
        rate, optimizer = (None, third) if is_optax_transformation(third) else (third, None)
        return build_problem(loss, params, rate, optimizer, **options, **static_options)

    converted = [_convert_axis(f"axis {name!r}", values) for name, values in axes.items()]
    point = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), converted)
    return Grid(trace_function(build, options, point), options, converted)


def _validate_axis(name: str, values: Any) -> Any:
    if isinstance(values, list | tuple) and values and all(map(_is_key_array, values)):
        values = jnp.stack(values)
    if not _is_key_array(values):
        numbers = convert_to_real(name, values)
        # Integers stay integers, to serve as seeds and indices.
        values = jnp.asarray(values) if is_traced(values) else np.array(values)
        values = numbers if values.dtype == object else values
    if values.ndim != 1 or not values.size:
        raise ValueError(f"{name} must be a non-empty list, got shape {values.shape}")
    return values


def _convert_axis(name: str, values: Any) -> Axis:
    if isinstance(values, jax.Array):
        return Axis(values, None)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = require_representable(name, values).astype(
            jax.dtypes.canonicalize_dtype(values.dtype)
        )
        if converted.dtype == values.dtype or values.dtype.kind != "f":
            return Axis(converted, None)
        in_range = np.isfinite(converted) & (converted != 0)
        errors = np.where(in_range, values - converted, 0).astype(converted.dtype)
    # Values that differ only in float64's last bits were meant to be equal.
    distinct = np.unique(values[in_range])
    is_apart = np.diff(distinct) > 1e-13 * np.abs(distinct[1:])
    is_merged = is_apart & (np.diff(distinct.astype(converted.dtype)) == 0)
    if is_merged.any():
        first, second = distinct[np.argmax(is_merged) :][:2]
        raise ValueError(
            f"{name} has the values {first} and {second}, which are equal in float32: "
            f"{ENABLE_X64_ADVICE}"
        )
    return Axis(converted, errors)


def _is_key_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and is_key(value.dtype)
