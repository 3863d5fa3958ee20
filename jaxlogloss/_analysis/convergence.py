"""Learning rates and the speed of convergence, from derivatives at the optimum."""

import dataclasses
import enum
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.linalg import toeplitz
from jax.tree_util import Partial

from .._core import validation
from .._core.dtypes import PyTree, cast_result, get_epsilon, upcast, use_full_precision
from .._core.objective import Loss
from .._core.staging import Function, flatten_with_inverse, stage_loss, validate_parameters
from .._core.tree_math import max_abs, replace_zero
from .._curvature.derivative import derivative
from .._curvature.hessian import hessian, on_vectors
from .._linalg.eigenvalues import extreme_eigenvalues
from .._linalg.lanczos import get_tolerance
from .._optimizers.constant_rate import compute_descent_updates, step
from .._termination.minimum import check_minimum

_HIGHEST_ORDER = 7
_OPTIMUM_TOLERANCE = 1e-3  # Relative. A given optimum this close is refined by Newton's method.


class Regime(enum.IntEnum):
    """How the error e behaves near the optimum.

    Attributes:
        SUPERLINEAR: e becomes `rate * e**order`, with `order` of 2 or more.
        LINEAR: e becomes `rate * e`, with `rate` below 1.
        SUBLINEAR: e shrinks, more slowly than at any linear rate.
        UNSTABLE: e does not shrink.
        INVALID: A traced input was out of range.
    """

    SUPERLINEAR = 0
    LINEAR = 1
    SUBLINEAR = 2
    UNSTABLE = 3
    INVALID = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LearningRates:
    """What `learning_rates` returns. A rate is NaN where what it needs is not known.

    Attributes:
        safe: 1/B, for a loss with a `curvature_bound` B. No step overshoots, from any start.
        safe_limit: 2/B. Every rate below it lowers the loss, from any start.
        optimal: 2/(smallest + largest curvature at the optimum), the fastest rate near it.
            Where the smallest is zero it equals `limit`, and a run must stay below it.
        limit: 2/largest. Above it the optimum repels.
    """

    safe: Array
    safe_limit: Array
    optimal: Array
    limit: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Convergence:
    """What `convergence` returns.

    Attributes:
        regime: A `Regime`, as an integer array.
        order: The power of the error in the next error. It is infinite if it is above 7.
        rate: The factor before that power. It is NaN for many parameters with `order` 2, where
            it depends on the direction.
    """

    regime: Array
    order: Array
    rate: Array


def learning_rates(loss: Loss, optimum: PyTree | None = None) -> LearningRates:
    """The learning rates that are safe from any start, and those that are best near the optimum.

    Args:
        optimum: A minimiser. It defaults to `loss.optimum`. A loss with only a `curvature_bound`
            needs none for its safe rates.

    >>> from jaxlogloss import LogLoss
    >>> rates = learning_rates(LogLoss(0.3))
    >>> print(rates.safe, f"{rates.optimal:.3f}")
    4.0 4.762
    """
    function = Function.of("loss", loss)
    bound = getattr(loss, "curvature_bound", None)
    if optimum is None and not hasattr(loss, "optimum") and bound is not None:
        bound = jnp.asarray(validation.convert_to_real("curvature_bound", bound))
        return LearningRates(1 / bound, 2 / bound, bound * jnp.nan, bound * jnp.nan)
    return _learning_rates(
        function, _minimiser(function, optimum), np.nan if bound is None else bound
    )


def convergence(loss: Loss, learning_rate: PyTree, optimum: PyTree | None = None) -> Convergence:
    """The regime, order and rate of descent near the optimum, without running it.

    Args:
        learning_rate: A positive number, or a pytree prefix of the parameters.
        optimum: A minimiser. It defaults to `loss.optimum`.

    >>> from jaxlogloss import LogLoss
    >>> result = convergence(LogLoss(0.5), 4.0)
    >>> print(Regime(result.regime).name, result.order, f"{result.rate:.4f}")
    SUPERLINEAR 3.0 0.0833
    """
    function = Function.of("loss", loss)
    optimum = _minimiser(function, optimum)
    return _convergence(
        function, optimum, validation.validate_learning_rate(learning_rate, optimum)
    )


def _minimiser(loss: Function, optimum: PyTree | None) -> PyTree:
    if optimum is None:
        if not hasattr(loss.restore(), "optimum"):
            raise ValueError("optimum is needed, as this loss has none of its own: try solve")
        return validate_parameters("loss.optimum", loss.restore().optimum)
    refined, reached = _refine(loss, validate_parameters("optimum", optimum))
    if not validation.is_traced(reached) and not reached:
        raise ValueError(
            f"optimum is not a minimum of the loss, got {validation.format_value(optimum)}: "
            "pass the params of a converged solve"
        )
    return refined


@jax.jit
def _refine(loss: Function, optimum: PyTree) -> tuple[PyTree, Array]:
    with use_full_precision():
        flat_loss, x = jax.lax.stop_gradient(on_vectors(stage_loss(loss, optimum), optimum))
        tol = _OPTIMUM_TOLERANCE * jnp.maximum(1, max_abs(x))
        found = check_minimum(flat_loss, x, tol, get_epsilon(optimum))
    x, restore = flatten_with_inverse(optimum)
    return restore(validation.nan_unless(found.is_minimum, x - found.offset)), found.is_minimum


def _spectrum(loss: Loss, x: Array) -> Array:
    """The smallest and the largest curvature, where rounding may have made zero negative."""
    ends = extreme_eigenvalues(Partial(hessian, loss, x), x, (-1, 1))
    return validation.nan_unless(jnp.isfinite(x).all(), jnp.maximum(ends, 0))


@jax.jit
def _learning_rates(loss: Function, optimum: PyTree, bound: Array) -> LearningRates:
    wide = upcast(optimum)
    with use_full_precision():
        smallest, largest = _spectrum(*on_vectors(stage_loss(loss, wide), wide))
    bound = validation.nan_unless(~jnp.isnan(largest), jnp.asarray(bound).astype(largest.dtype))
    rates = (1 / bound, 2 / bound, 2 / (smallest + largest), 2 / largest)
    return LearningRates(*(cast_result(rate, optimum) for rate in rates))


@jax.jit
def _convergence(loss: Function, optimum: PyTree, learning_rate: PyTree) -> Convergence:
    wide = upcast(optimum)
    analyse = _one_variable if optax.tree.size(wide) == 1 else _many_variables
    with use_full_precision():
        order, rate, neutral, creeps_in = analyse(stage_loss(loss, wide), wide, learning_rate)
    regime = jnp.select(
        [jnp.isnan(order), order > 1, neutral & creeps_in, neutral | (rate > 1)],
        [int(x) for x in (Regime.INVALID, Regime.SUPERLINEAR, Regime.SUBLINEAR, Regime.UNSTABLE)],
        int(Regime.LINEAR),
    )
    return Convergence(regime.astype(jnp.int32), *(cast_result(x, optimum) for x in (order, rate)))


def _one_variable(loss: Partial, optimum: PyTree, learning_rate: PyTree) -> tuple[Array, ...]:
    """The order and rate are the first term of the update map's Taylor series that is not zero."""
    (x,), restore = flatten_with_inverse(optimum)
    eps = get_epsilon(x)

    def update(x: Array) -> Array:
        return flatten_with_inverse(step(loss, restore(x[None]), learning_rate))[0][0]

    powers = np.arange(1, _HIGHEST_ORDER + 1)
    series = jnp.stack([derivative(update, k)(x) / math.factorial(k) for k in powers.tolist()])
    # The optimum is only known so well, and moving it leaks each term into the one before.
    unsure = 4 * (
        eps * jnp.maximum(1, jnp.abs(x)) + jnp.abs((update(x) - x) / replace_zero(1 - series[0]))
    )
    leak = jnp.append(jnp.abs(series[1:]) * powers[1:].astype(x.dtype), jnp.zeros_like(x))
    noise = (unsure * leak).at[0].add(8 * eps)
    present = jnp.abs(series) > noise
    first = jnp.argmax(present)
    order = jnp.where(present.any(), first.astype(x.dtype) + 1, jnp.inf)
    rate = jnp.where(present.any(), jnp.abs(series[first]), 0)
    neutral = jnp.abs(jnp.abs(series[0]) - 1) <= noise[0]

    # At a slope of +-1, the first term by which two steps differ from none decides.
    cleaned = jnp.where(present, series, 0).at[0].set(jnp.sign(series[0]))
    twice, terms = _compose_with_itself(cleaned)[1:], _compose_with_itself(jnp.abs(cleaned))[1:]
    decisive = jnp.abs(twice) > eps**0.5 * terms
    creeps_in = decisive.any() & (twice[jnp.argmax(decisive)] < 0)
    nan_if_invalid = partial(validation.nan_unless, ~jnp.isnan(series[0] + x))
    return nan_if_invalid(order), nan_if_invalid(rate), neutral, creeps_in


def _compose_with_itself(series: Array) -> Array:
    """Both series start at the first power."""
    polynomial = jnp.pad(series, (1, 0))
    # Not jnp.convolve, which under vmap lets one member's NaN spread to the others.
    times_polynomial = jnp.tril(toeplitz(polynomial))
    composed = jnp.zeros_like(polynomial)
    for coefficient in series[::-1]:
        composed = times_polynomial @ composed.at[0].add(coefficient)
    return composed[1:]


def _many_variables(loss: Partial, optimum: PyTree, learning_rate: PyTree) -> tuple[Array, ...]:
    """The update map's Jacobian is 1 - RH, and sqrt(R) H sqrt(R) has the eigenvalues of RH."""
    flat_loss, x = on_vectors(loss, optimum)
    rates = flatten_with_inverse(
        compute_descent_updates(optax.tree.full_like(optimum, -1), learning_rate)
    )[0]
    rescaled = Partial(lambda loss, x, root, u: loss(x + root * u), flat_loss, x, jnp.sqrt(rates))
    smallest, largest = _spectrum(rescaled, 0 * x)
    rate = jnp.maximum(1 - smallest, largest - 1)
    noise = (16 * get_epsilon(x) if x.size <= 32 else get_tolerance(x.dtype)) * largest
    order = validation.nan_unless(~jnp.isnan(rate), jnp.where(rate <= noise, 2, 1).astype(x.dtype))
    return (
        order,
        jnp.where(order > 1, jnp.nan, rate),
        jnp.abs(rate - 1) <= noise,
        largest < 2 - noise,
    )
