"""How many steps descent on the log-loss would take, in time that does not grow with the answer.

Steps are simulated where they change quickly, skipped in one jump on the flat tails, and counted
in closed form once they change slowly.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core import validation
from .._core.control_flow import while_loop
from .._core.dtypes import cast_result, get_epsilon, upcast
from .._curvature.derivative import derivative
from .._losses.regression import LogLoss

_MAX_SIMULATED_STEPS = 128
_TAIL_OFFSET = 20  # This far into a tail, the gradient is constant to nine digits.


def predict_steps(loss: LogLoss, params: Any, learning_rate: Any, *, tol: Any = None) -> Array:
    """The number of steps, in exact arithmetic, to come within `tol` of the optimum.

    The result is a float, since it can be as large as e^100. It is infinite above the limit.

    Args:
        params: The start, a single number.
        tol: The distance from the optimum. It defaults to the square root of the machine epsilon.

    >>> print(predict_steps(LogLoss(0.3), 0.0, 4.0, tol=1e-3))
    4.0
    """
    if not isinstance(loss, LogLoss):
        raise TypeError(f"loss must be a LogLoss, got {validation.format_value(loss)}")
    validation.validate_shape("p", loss.p, ())
    start = validation.validate_shape(
        "params", validation.validate_range("params", params, validation.FINITE), ()
    )
    rate = validation.validate_shape(
        "learning_rate", validation.convert_to_real("learning_rate", learning_rate), ()
    )
    return _predict_steps(
        loss,
        start,
        validation.validate_learning_rate(rate, start),
        validation.validate_tolerance(tol, start),
    )


@jax.jit
def _predict_steps(loss: LogLoss, start: Array, rate: Array, tol: Array) -> Array:
    loss, x, rate, tol = jax.lax.stop_gradient(upcast((loss, start, rate, tol)))
    left_tail, right_tail = jnp.log(loss.p) - _TAIL_OFFSET, _TAIL_OFFSET - jnp.log(loss.complement)

    def is_outside_tolerance(x: Array) -> Array:
        return jnp.abs(x - loss.optimum) > tol

    def simulate_step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, steps, iteration = carry
        tail_start = jnp.clip(x, left_tail, right_tail)
        step_length = rate * jnp.where(x < 0, loss.p, loss.complement)
        tail_distance = jnp.abs(x - tail_start)
        skipped_steps = jnp.floor(tail_distance / step_length)
        x = tail_start + jnp.sign(x - tail_start) * jnp.clip(
            tail_distance - skipped_steps * step_length, 0, step_length
        )
        return x - rate * jax.grad(loss)(x), steps + skipped_steps + 1, iteration + 1

    end, steps, _ = while_loop(
        lambda carry: is_outside_tolerance(carry[0]) & (carry[2] < _MAX_SIMULATED_STEPS),
        simulate_step,
        (x, jnp.zeros_like(x), jnp.int32(0)),
    )
    scaled_rate = rate * derivative(loss, 2)(loss.optimum)
    error = end - loss.optimum
    remaining_steps = jnp.where(
        scaled_rate < 1,
        _count_monotone_steps(loss, error, rate, scaled_rate, tol),
        _count_oscillating_steps(loss, error, scaled_rate, tol),
    )
    steps += jnp.where(is_outside_tolerance(end), jnp.ceil(remaining_steps), 0)
    is_above_limit = scaled_rate > 2 + 8 * get_epsilon(x) * jnp.maximum(1, jnp.abs(loss.optimum))
    steps = jnp.where(is_outside_tolerance(x) & (is_above_limit | (tol == 0)), jnp.inf, steps)
    return cast_result(jnp.where(jnp.isnan(x + scaled_rate + tol), jnp.nan, steps), start)


def _count_monotone_steps(
    loss: LogLoss, error: Array, rate: Array, scaled_rate: Array, tol: Array
) -> Array:
    """The time that the gradient flow takes, corrected for whole steps near the optimum."""

    def compute_log_abs_expm1(e: Array) -> Array:
        return jnp.maximum(e, 0) + jnp.log(-jnp.expm1(-jnp.abs(e)))

    def integrate_flow(side: int) -> Array:
        return compute_log_abs_expm1(side * error) - compute_log_abs_expm1(
            side * jnp.sign(error) * tol
        )

    flow_time = integrate_flow(1) / (rate * loss.complement) + integrate_flow(-1) / (rate * loss.p)
    e_folding_count = jnp.maximum(jnp.log(jnp.minimum(jnp.abs(error), 1) / tol), 0)
    return flow_time + e_folding_count * jnp.where(
        scaled_rate > 1e-3, -1 / jnp.log1p(-scaled_rate) - 1 / scaled_rate, -0.5
    )


def _count_oscillating_steps(loss: LogLoss, error: Array, scaled_rate: Array, tol: Array) -> Array:
    """The time that the amplitude u takes under du/dn = -decay u - cubic u^3."""
    decay = -jnp.log(jnp.clip(scaled_rate - 1, max=1))
    cubic = 2 / 3 * (1 - 3 * loss.p * loss.complement)
    at_limit = (1 / tol**2 - 1 / error**2) / (2 * cubic)
    # log((cubic + decay / tol^2) / (cubic + decay / error^2)), safe from overflow.
    at_end, at_start = (
        jnp.logaddexp(0, jnp.log(decay / cubic) - 2 * jnp.log(jnp.abs(u))) for u in (tol, error)
    )
    return jnp.where(decay > 0, (at_end - at_start) / (2 * decay), at_limit)
