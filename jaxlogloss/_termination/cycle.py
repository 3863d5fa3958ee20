"""Whether iterates that returned to a point have settled on a cycle.

A slowly shrinking oscillation also returns, and in floating point it may return exactly. So take a
Newton step towards the true cycle, and require it to be far shorter than the cycle is wide.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.control_flow import fori_loop, max_over_batch, while_loop
from .._core.tree_math import max_abs, norm, normalize, select_tree
from .._optimizers.dynamics import Dynamics

MAX_PERIOD = 64
_CLEARANCE = 32
_MAX_AMPLIFICATION = 256  # Of one period's rounding error, by a weakly attracting cycle.
_DRIFT_STEPS = 64  # Over this many steps a drift adds up, and rounding noise does not.


class CycleEvidence(NamedTuple):
    period: Array  # From 2 to `MAX_PERIOD`, or 0.
    gap: Array  # The farthest from the start that a period has ended.


class _OrbitState(NamedTuple):
    x: Array
    tangent: Array
    noise: Array  # The rounding error accumulated on the way.
    separation: Array  # From the start to the nearest point passed on the way.
    first_step_length: Array
    step_count: Array


class _FloquetState(NamedTuple):
    """Power iteration on the Jacobian of one period."""

    direction: Array
    orbit: _OrbitState
    gap: Array
    log_growth: Array
    period_count: Array
    is_verifying: Array
    is_verified: Array
    is_done: Array


def get_return_threshold(epsilon: float) -> float:
    """An iterate this many step lengths from an earlier one has returned to it."""
    return epsilon**0.5 / 16


def is_rounding_jitter(width: Array, x: Array, epsilon: float) -> Array:
    """Whether rounding alone can sustain an oscillation of this width around a weak attractor."""
    return width < epsilon**0.25 * (1 + max_abs(x))


def check_cycle(
    dynamics: Dynamics,
    max_period: Array,
    step_count: Array,
    tol: Array,
    epsilon: float,
    unroll: int,
) -> CycleEvidence:
    """Look for a stable cycle within `tol` of `dynamics.start`. The program holds one step.

    Args:
        max_period: The steps after which the run returned. 0 skips the check.
        step_count: The steps that the run has taken.
    """
    start = dynamics.start
    is_scalar = start.size == 1
    # Enough for a tangent to shrink, given that the run shrank to rounding in its steps so far.
    step_budget = 4 * max_period + 256 + step_count // 8

    def follow_orbit(origin: Array, direction: Array, max_steps: Array) -> _OrbitState:
        def is_open(orbit: _OrbitState) -> Array:
            threshold = get_return_threshold(epsilon) * orbit.first_step_length
            is_away = (max_abs(orbit.x - start) > threshold) | (orbit.step_count == 0)
            return is_away & (orbit.step_count < max_steps)

        def advance(_: Array, orbit: _OrbitState) -> _OrbitState:
            x, tangent, growth = dynamics.propagate_tangent(orbit.x, orbit.tangent)[:3]
            is_first = orbit.step_count == 0
            is_nearer = ~is_first & (max_abs(orbit.x - start) < max_abs(orbit.separation))
            following = _OrbitState(
                x,
                tangent,
                orbit.noise * growth + 2 * epsilon * (1 + max_abs(x) + max_abs(orbit.x)),
                jnp.where(is_nearer, orbit.x - start, orbit.separation),
                jnp.where(is_first, max_abs(x - orbit.x), orbit.first_step_length),
                orbit.step_count + 1,
            )
            return select_tree(is_open(orbit), following, orbit)

        return while_loop(
            lambda orbit: max_over_batch(is_open(orbit)),
            lambda orbit: fori_loop(unroll, advance, orbit, unroll),
            _OrbitState(origin, direction, zero, jnp.full_like(start, jnp.inf), zero, jnp.int32(0)),
        )

    def estimate_floquet_multiplier(state: _FloquetState) -> Array:
        if is_scalar:
            return state.orbit.tangent[0]
        return jnp.exp(state.log_growth / state.period_count.astype(start.dtype))

    def is_closed(state: _FloquetState) -> Array:
        margin, noise = 1 - estimate_floquet_multiplier(state), state.orbit.noise
        if is_scalar:
            allowed_gap = tol * margin + noise
        else:
            # Any gap that rounding cannot explain may hide a slow drift in some of the parameters.
            amplification = jnp.minimum(4 / jnp.abs(margin), _MAX_AMPLIFICATION)
            ulps = 8 * epsilon * (1 + max_abs(start))
            allowed_gap = jnp.minimum(amplification * noise, tol / 2 + ulps)
        return (state.orbit.step_count > 1) & (state.gap <= allowed_gap)

    def is_undecided(state: _FloquetState) -> Array:
        """A period's Jacobian is not symmetric: it may stretch a direction that later shrinks."""
        stays_close = state.gap <= _MAX_AMPLIFICATION * state.orbit.noise
        is_unclear = (state.log_growth > -1.5) & (state.log_growth < 15)
        budget = jnp.where(is_unclear, step_budget, _DRIFT_STEPS)
        has_budget = state.period_count * state.orbit.step_count < budget
        return (state.period_count < 1) | (stays_close & has_budget & (not is_scalar))

    def compute_cycle_distance(state: _FloquetState) -> Array:
        return (state.gap + state.orbit.noise) / (1 - estimate_floquet_multiplier(state))

    def iterate(state: _FloquetState) -> _FloquetState:
        # A false cycle collapses along its separation, so the first period only finds that.
        is_second = (state.period_count == 0) & (not is_scalar)
        direction = normalize(jnp.where(is_second, state.orbit.separation, state.orbit.tangent))
        # Amid chaos a long orbit may attract only within rounding. So measure the multiplier once
        # more, as far away as the true cycle may be (Kantorovich's condition).
        shifted = start + compute_cycle_distance(state) * state.direction
        origin, tangent, max_steps = select_tree(
            state.is_verifying,
            (shifted, state.direction, state.orbit.step_count),
            (state.orbit.x, direction, max_period),
        )
        orbit = follow_orbit(origin, tangent, jnp.where(state.is_done, 0, max_steps))

        allowed_change = (1 - jnp.abs(estimate_floquet_multiplier(state))) / 2
        is_verified = norm(orbit.tangent - state.orbit.tangent) < allowed_change
        verified = state._replace(is_verified=is_verified, is_done=jnp.array(True))

        log_growth = state.log_growth + jnp.log(norm(orbit.tangent))
        measured = state._replace(
            direction=direction,
            orbit=orbit,
            gap=jnp.maximum(state.gap, max_abs(orbit.x - start)),
            log_growth=jnp.where(state.period_count < 0, 0, log_growth),
            period_count=state.period_count + 1,
        )
        is_attracting = (jnp.abs(estimate_floquet_multiplier(measured)) < 1) & (
            _CLEARANCE * compute_cycle_distance(measured) <= max_abs(orbit.separation)
        )
        is_decided, is_plausible = ~is_undecided(measured), is_attracting & is_closed(measured)
        measured = measured._replace(is_verifying=is_decided, is_done=is_decided & ~is_plausible)
        return select_tree(state.is_verifying, verified, measured)

    ones, zero, no = jnp.ones_like(start), jnp.zeros((), start.dtype), jnp.array(False)
    orbit = _OrbitState(start, ones, zero, ones, zero, jnp.int32(0))
    first = _FloquetState(
        ones, orbit, zero, zero, jnp.int32(is_scalar - 1), no, no, max_period == 0
    )
    end = while_loop(lambda state: ~state.is_done, iterate, first)

    # A quadratic at its limit rate alternates between two points for ever, with no attraction.
    is_wide = max_abs(end.orbit.separation) > 2 * epsilon ** (1 / 3) + 64 * epsilon * max_abs(start)
    is_neutral = (jnp.abs(1 - estimate_floquet_multiplier(end)) <= 8 * epsilon) & is_wide
    is_cycle = is_closed(end) & (end.is_verified | is_neutral)
    return CycleEvidence(jnp.where(is_cycle, end.orbit.step_count, 0), end.gap)
