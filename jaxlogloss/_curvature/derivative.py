"""Derivatives of any order of a function of one variable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core import validation

MAX_ORDER = 12  # Each order more than doubles the size of the traced program.


def derivative(fn: Callable[..., Any], order: int) -> Callable[..., Array]:
    """Return the derivative of `fn` in its first argument, a scalar.

    Args:
        fn: A function with a scalar result. Further arguments are passed on.
        order: From 0 to 12.

    >>> print(derivative(lambda x: x**4, 3)(2))
    48.0
    """
    validation.validate_callable("fn", fn)
    differentiated = fn
    for _ in range(validation.validate_count("order", order, maximum=MAX_ORDER)):
        differentiated = jax.grad(differentiated)

    def evaluate_derivative(x: Any, *args: Any, **kwargs: Any) -> Array:
        x = validation.validate_shape("x", jnp.asarray(validation.convert_to_real("x", x)), ())
        return differentiated(x, *args, **kwargs)

    return evaluate_derivative
