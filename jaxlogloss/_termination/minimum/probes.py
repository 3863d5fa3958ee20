"""The stages that evaluate the loss where the Hessian says nothing."""

import jax.numpy as jnp
from jax import Array

from ..._core.tree_math import dot, max_abs, norm, replace_zero, select_tree
from .state import REMAINDER_FACTOR, CheckState, Query, Response, Stage, select_stage

_PROBE_RADII = (0.0, 0.02, 0.3)  # Each is at least four times the tolerance.
_PROBES_PER_RADIUS = 6  # Both signs of the direction, and then steps down the gradient.


def start_probing(query: Query, state: CheckState) -> CheckState:
    if query.is_convex:
        return _finish_probing(query, state)
    return state._replace(
        stage=jnp.int32(Stage.PROBE_NEARBY),
        displacement=_resize(query, state.equilibration.scale * state.direction, jnp.int32(0)),
        rhs=jnp.zeros_like(state.rhs),
    )


def probe_nearby(query: Query, state: CheckState, response: Response) -> CheckState:
    scale, row_norms, _, _ = state.equilibration
    radius_index, probe_index = jnp.divmod(state.evaluation_count, _PROBES_PER_RADIUS)
    displacement = response.point - (query.x - state.offset)
    scaled = displacement / scale
    rise, slope = response.value - state.center_value, dot(response.grad, displacement)
    terms = state.matrix_norm * norm(query.x / scale) * norm(row_norms * scaled)
    noise = state.value_noise + 8 * query.epsilon * (jnp.abs(state.center_value) + terms)
    # The slope must agree, since a loss may carry the rounding of terms far larger than itself.
    is_lower = (rise < -noise) & (slope < rise / 2)

    is_pair = probe_index == 1
    first_rise, first_slope = state.first_probe
    is_concave = is_pair & state.is_negative & (first_slope + slope < 0)
    is_bracketed = is_pair & (jnp.minimum(first_rise, rise) > noise)
    # Along the tangent of a curved manifold, the loss grows with the fourth power.
    curvature = REMAINDER_FACTOR * max_abs(state.curvature_range)
    quadratic_slope = (curvature + query.epsilon * state.matrix_norm) * dot(scaled, scaled)
    is_curved = is_pair & (jnp.minimum(first_slope, slope) > quadratic_slope)
    is_curved &= jnp.minimum(first_rise, rise) > 8 * query.epsilon * jnp.abs(state.center_value)
    state = state._replace(
        first_probe=jnp.stack([rise, slope]),
        is_curved=state.is_curved | is_curved,
        is_saddle=is_lower | is_concave,
    )

    is_radius_over = probe_index == _PROBES_PER_RADIUS - 1
    is_last = is_radius_over & (state.is_curved | (radius_index == len(_PROBE_RADII) - 1))
    is_over = state.is_saddle | is_last | (is_bracketed & ~state.is_flat)
    downhill = displacement - 0.7 * _resize(query, response.grad, radius_index)
    displacement = jnp.select(
        [is_radius_over, probe_index == 0], [scale * state.direction, -displacement], downhill
    )
    next_radius_index = radius_index + is_radius_over.astype(jnp.int32)
    probing = state._replace(displacement=_resize(query, displacement, next_radius_index))
    return select_tree(is_over, _finish_probing(query, state), probing)


def probe_tail(query: Query, state: CheckState, response: Response) -> CheckState:
    """A symmetry of the loss holds at any distance. Back along a tail, the loss rises."""
    noise = query.epsilon**0.75 * jnp.abs(state.center_value)
    is_tail = ~(response.value <= state.center_value + noise) | (state.matrix_norm == 0)
    was_drifting = ~state.is_flat
    stage = select_stage(
        (is_tail, Stage.DONE),
        (was_drifting & state.is_settled, Stage.MULTIPLY),
        (state.is_flat & (state.evaluation_count == 0), Stage.PROBE_TAIL),
        default=Stage.DONE,
    )
    return state._replace(
        stage=stage,
        displacement=jnp.where(was_drifting, 0, -state.displacement),
        rhs=jnp.where(was_drifting, state.direction, 0),
        is_tail=is_tail,
    )


def _finish_probing(query: Query, state: CheckState) -> CheckState:
    scale = state.equilibration.scale
    may_be_tail = state.is_flat & state.is_saturated & ~state.is_saddle
    return state._replace(
        stage=select_stage((may_be_tail, Stage.PROBE_TAIL), default=Stage.DONE),
        displacement=-3 * norm(query.x / scale) * scale * state.direction,
        rhs=jnp.zeros_like(state.rhs),
    )


def _resize(query: Query, displacement: Array, radius_index: Array) -> Array:
    radius = jnp.array(_PROBE_RADII, query.x.dtype)[radius_index]
    return displacement / replace_zero(
        max_abs(displacement / jnp.maximum(radius, 4 * query.radius))
    )
