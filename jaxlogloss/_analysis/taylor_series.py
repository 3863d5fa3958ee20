"""The local behaviour of descent in one variable, from the Taylor series of its update map."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import toeplitz

from .._core import validation
from .._core.dtypes import PyTree, get_epsilon, use_full_precision
from .._core.objective import Objective
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import flatten, replace_zero
from .._curvature.derivative import derivative

_MAX_ORDER = 7


class LocalDynamics(NamedTuple):
    order: Array
    rate: Array
    is_neutral: Array  # The linear rate is 1, to within its uncertainty.
    is_attracting: Array  # If it is neutral, by the terms of higher order; or else by `rate`.


def analyze_update_map(objective: Objective, optimum: PyTree, rate: PyTree) -> LocalDynamics:
    """The order and rate are those of the first nonzero term of the series."""
    # Each order doubles the program, so an eager call first tries whether four terms decide.
    if not validation.is_traced((objective, optimum, rate)):
        dynamics = _analyze_series(objective, optimum, rate, 4)
        order, _, is_neutral, _ = dynamics
        if not validation.is_traced(order) and order.item() < 4 and not is_neutral:
            return dynamics
    return _analyze_series(objective, optimum, rate, _MAX_ORDER)


@partial(jit_with_auto_axes, static_argnums=(3,))
def _analyze_series(
    objective: Objective, optimum: PyTree, learning_rate: PyTree, term_count: int
) -> LocalDynamics:
    flat_objective, (x,) = objective.flatten(optimum)
    (learning_rate,), eps = flatten(learning_rate), get_epsilon(x)
    compute_slope = jax.grad(lambda x: flat_objective(x[None]))
    with use_full_precision():
        terms = [derivative(compute_slope, k)(x) / math.factorial(k) for k in range(term_count + 1)]
    slope, slope_series = terms[0], jnp.stack(terms[1:])
    curvature = slope_series[0]

    # An error in the optimum changes each term in proportion to the next one.
    optimum_error = 4 * (eps * jnp.maximum(1, abs(x)) + abs(slope / replace_zero(curvature)))
    next_terms = abs(slope_series[1:]) * jnp.arange(2, term_count + 1, dtype=x.dtype)
    slope_noise = optimum_error * jnp.pad(next_terms, (0, 1))
    series = (-learning_rate * slope_series).at[0].add(1)
    noise = (learning_rate * slope_noise).at[0].add(8 * eps)
    is_nonzero = abs(series) > noise
    first = jnp.argmax(is_nonzero)
    order = jnp.where(is_nonzero.any(), first.astype(x.dtype) + 1, jnp.inf)
    rate = jnp.where(is_nonzero.any(), abs(series[first]), 0)
    # The curvature decides whether the multiplier is +1, since `1 - rate * curvature` can round.
    is_neutral = (abs(curvature) <= slope_noise[0]) | (abs(series[0] + 1) <= noise[0])

    # At a multiplier of +-1, the first nonlinear term of two steps decides.
    neutral_series = jnp.where(is_nonzero, series, 0).at[0].set(jnp.sign(series[0]))
    two_steps = _compose_with_itself(neutral_series)[1:]
    is_decisive = abs(two_steps) > eps**0.5 * _compose_with_itself(abs(neutral_series))[1:]
    is_attracting = jnp.where(
        is_neutral,
        is_decisive.any() & (two_steps[jnp.argmax(is_decisive)] < 0),
        (curvature > 0) & (series[0] > -1),
    )
    is_valid = ~jnp.isnan(series[0] + x)
    order, rate = (validation.nan_unless(is_valid, value) for value in (order, rate))
    return LocalDynamics(order, rate, is_neutral, is_attracting)


def _compose_with_itself(series: Array) -> Array:
    """Both series start at the first power."""
    polynomial = jnp.pad(series, (1, 0))
    # Not jnp.convolve, which under vmap lets one member's NaN spread to the others.
    multiplication = jnp.tril(toeplitz(polynomial))
    composed = jnp.zeros_like(polynomial)
    with use_full_precision():
        for coefficient in series[::-1]:
            composed = multiplication @ composed.at[0].add(coefficient)
    return composed[1:]
