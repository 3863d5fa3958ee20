"""How fast nearby runs separate."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from .._core.control_flow import scan
from .._core.dtypes import PyTree, cast_result, use_full_precision
from .._core.objective import Loss, Objective, build_objective
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import has_nan, make_probe_vector, normalize
from .._core.validation import MAX_COUNT, nan_unless, validate_count
from .._optimizers.adapter import Optimizer, build_optimizer
from .._optimizers.dynamics import Dynamics


class _LyapunovState(NamedTuple):
    x: Array
    counters: list[Array]  # The leaves of the optimizer's state that are not perturbed.
    tangent: Array
    log_growth: Array
    compensation: Array
    step: Array


def lyapunov_exponent(
    loss: Loss,
    params: PyTree,
    learning_rate: PyTree | None = None,
    *,
    steps: int,
    optimizer: Any = None,
    burn_in: int | None = None,
) -> Array:
    """The mean logarithm of the factor by which a step stretches a small perturbation.

    It is negative where descent converges or cycles, and positive where it is chaotic.

    Args:
        steps: The number of steps to average over.
        optimizer: Any Optax transformation, in place of `learning_rate`. The perturbation then
            covers its state too.
        burn_in: Steps taken first, to let the run settle. It defaults to a quarter of `steps`.

    >>> from jaxlogloss import LogLoss
    >>> print(f"{lyapunov_exponent(LogLoss(0.3), 0.0, 10.0, steps=1000):.3f}")
    -0.234
    """
    objective, start = build_objective(loss, params, take_steps=True)
    staged_optimizer = build_optimizer(objective, start, learning_rate, optimizer)
    steps = validate_count("steps", steps, minimum=1)
    burn_in = steps // 4 if burn_in is None else burn_in
    burn_in = validate_count("burn_in", burn_in, maximum=MAX_COUNT - steps)
    return _compute_exponent(objective, staged_optimizer, start, steps, burn_in)


@functools.partial(jit_with_auto_axes, static_argnums=(3, 4))
def _compute_exponent(
    objective: Objective, optimizer: Optimizer, params: PyTree, steps: int, burn_in: int
) -> Array:
    def iterate(state: _LyapunovState) -> tuple[_LyapunovState, None]:
        x, tangent, growth, counters = dynamics.propagate_tangent(
            state.x, state.tangent, state.counters, state.step
        )
        # Kahan's summation: a plain float32 total is off in the third digit after 1e6 steps.
        term = jnp.where(state.step < burn_in, 0, jnp.log(growth)) + state.compensation
        total = state.log_growth + term
        compensation = jnp.where(jnp.isfinite(total), term - (total - state.log_growth), 0)
        tangent = jnp.where(growth == 0, first_tangent, normalize(tangent))
        return _LyapunovState(x, counters, tangent, total, compensation, state.step + 1), None

    with use_full_precision():
        dynamics = Dynamics(objective, optimizer, params, optimizer.init(objective, params))
        x, zero = dynamics.start, jnp.zeros((), dynamics.start.dtype)
        # Only the parameters are perturbed at first: Adam's root has no derivative at zero moments.
        is_parameter = jnp.arange(x.size) < optax.tree.size(params)
        first_tangent = normalize(jnp.where(is_parameter, make_probe_vector(x), 0))
        start = _LyapunovState(x, dynamics.counters, first_tangent, zero, zero, jnp.int32(0))
        end, _ = scan(iterate, start, burn_in + steps)
    return cast_result(nan_unless(~has_nan(end.x), end.log_growth / steps), params)
