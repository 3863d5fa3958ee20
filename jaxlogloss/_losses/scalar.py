"""The log-loss of one variable."""

import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core import validation
from .._core.dtypes import get_float_limits, get_rounding_error, get_working_dtype
from .binary import compute_cross_entropy, compute_sigmoid_pair
from .pytree import ValidatedPytree


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class LogLoss(ValidatedPytree):
    """The log-loss of one variable x against a target probability p in (0, 1).

    An array of p is a batch of losses, for `jax.vmap`.

    Attributes:
        p: The target.
        complement: 1 - p, to full relative precision.
        optimum: The minimiser, log(p / (1 - p)).
        curvature_bound: 1/4, the largest second derivative.

    >>> print(f"{LogLoss(0.3).optimum:.4f}")
    -0.8473
    """

    p: Array
    complement: Array
    optimum: Array
    curvature_bound: ClassVar[float] = 0.25

    def __init__(self, p: Any) -> None:
        self._set_fields(*expand_probability("p", p))

    @classmethod
    def from_logit(cls, optimum: Any) -> "LogLoss":
        """The loss with its minimum at `optimum`, for a p too close to 0 or 1 to represent."""
        original = validation.convert_to_real("optimum", optimum)
        dtype = get_working_dtype(original)
        limit = -math.log(get_float_limits(dtype).tiny)
        optimum = validation.validate_range("optimum", original, validation.FINITE, dtype)
        if validation.is_traced(optimum):
            optimum = validation.nan_unless(jnp.abs(optimum) < limit, optimum)
            return cls.tree_unflatten((), (*compute_sigmoid_pair(optimum), optimum))
        x = np.asarray(original, np.float64)
        message = validation.format_overflow("exp(-|optimum|)", dtype)
        validation.require_all(abs(x) < limit, x, message)
        fields = 1 / (1 + np.exp(-x)), 1 / (1 + np.exp(x)), x[()]
        return cls.tree_unflatten((), (field.astype(dtype) for field in fields))

    def __call__(self, x: Any) -> Array:
        x = jnp.asarray(validation.convert_to_real("x", x))
        return compute_cross_entropy(x, self.p, self.complement)


def expand_probability(name: str, value: Any, dtype: Any = None) -> tuple[Any, Any, Any]:
    """Validate a probability, and return it with its complement and its logit."""
    p = validation.convert_to_real(name, value)
    dtype = get_working_dtype(p) if dtype is None else dtype
    if validation.is_traced(p):
        p = p.astype(dtype)
        complement = 1 - p
        if (rounding_error := get_rounding_error(value)) is not None:
            complement -= rounding_error.astype(dtype)
        is_valid = (p > 0) & (complement > 0)
        p, complement = (validation.nan_unless(is_valid, x) for x in (p, complement))
        return p, complement, jnp.log(p / complement)
    # On the host in float64, so that 1 - 1e-9 keeps its complement when JAX works in float32.
    p = np.asarray(p, np.float64)[()]
    tiny = get_float_limits(dtype).tiny
    if p.ndim or not tiny <= p < 1:  # A valid scalar skips the formatting of both messages.
        message = f"{name} must be {validation.PROBABILITY.description}"
        validation.require_all(validation.PROBABILITY.contains(p), p, message)
        validation.require_all(p >= tiny, p, validation.format_overflow(name, dtype))
    return dtype.type(p), dtype.type(1 - p), dtype.type(np.log(p / (1 - p)))
