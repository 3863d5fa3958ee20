"""The stages that scale the Hessian, and estimate the nearest stationary point."""

import jax.numpy as jnp
from jax import Array

from ..._core.tree_math import dot, make_probe_vector, max_abs, norm, normalize
from ..._linalg.conjugate_gradient import CGResult
from ..._linalg.equilibration import get_equilibration_probe, step_equilibration
from .state import REMAINDER_FACTOR, CheckState, Query, Response, Stage, select_stage

_MAX_NEWTON_STEPS = 20
_TRANSIENT_NEWTON_STEPS = 8  # After these, steps on a tail have a steady length.
_SIGNIFICANT_STEP = 5e-4  # Relative. An exponential underflows before its Newton step is shorter.


def equilibrate(query: Query, state: CheckState, response: Response) -> CheckState:
    scale = state.equilibration.scale
    equilibration = step_equilibration(state.equilibration, response.product, state.is_retry)
    stretch = norm(response.product / scale) / norm(scale * state.rhs)
    return state._replace(
        stage=select_stage((equilibration.is_done, Stage.NEWTON), default=Stage.EQUILIBRATE),
        rhs=get_equilibration_probe(equilibration),
        equilibration=equilibration,
        matrix_norm=max_abs(equilibration.row_norms),
        largest_curvature=jnp.fmax(state.largest_curvature, stretch),
    )


def take_newton_step(query: Query, state: CheckState, response: Response) -> CheckState:
    scale, solve, count = state.equilibration.scale, response.solve, state.evaluation_count + 1
    step = scale * solve.solution
    offset = (query.x - response.point) + step
    change = offset - state.offset
    matrix_norm = jnp.maximum(state.matrix_norm, solve.matrix_norm)
    noise = estimate_gradient_noise(query, scale, matrix_norm, response.value)
    is_noise = solve.is_blocked & (solve.residual_norm <= noise)
    is_exact = is_solve_exact(query, state, solve)
    is_solved = is_exact | (is_noise & _do_rows_agree(query, state, solve) & (query.floor == 0))

    # On an exponential tail, every Newton step has the same length, however short.
    is_significant = jnp.abs(change) > _SIGNIFICANT_STEP * jnp.abs(query.x)
    ratio = change / state.change
    is_steady = is_significant & (ratio > 0.9) & (ratio < 2) & (query.floor == 0)
    steady_counts = jnp.where(is_steady, state.steady_counts + 1, 0)
    # Towards a minimiser they shorten gradually. They stop at once where a tail underflows.
    has_stopped = (state.steady_counts > 1) & ~(ratio > 0.4)
    is_last = (count >= _MAX_NEWTON_STEPS) | has_stopped.any()
    is_drifting = is_steady | has_stopped
    is_transient = (count < _TRANSIENT_NEWTON_STEPS) & is_significant.any()
    bound = jnp.abs(offset) + REMAINDER_FACTOR * jnp.abs(change)
    # Two estimates, so that the second measures the rounding noise in the first.
    is_settled = is_solved & is_near(query, bound) & (count > 1)
    product_budget = state.product_budget - solve.iteration_count - 1
    is_abandoned = ~is_near(query, offset) & ((product_budget <= 0) | ~is_significant.any())
    is_over = is_last | is_abandoned | (is_settled & ~is_transient & ~is_drifting.any())
    may_be_tail = (product_budget > 0) & response.is_saturated & jnp.isfinite(offset).all()
    stage = select_stage(
        (~is_over, Stage.NEWTON),
        (query.floor > 0, Stage.DONE),
        (is_last & is_drifting.any(), Stage.PROBE_TAIL),
        (is_settled | (may_be_tail & ~is_significant.any()), Stage.MULTIPLY),
        default=Stage.DONE,
    )

    # Each estimate starts a few ulps from the last, so that it has other rounding errors.
    jitter = jnp.minimum(
        16 * query.epsilon * jnp.abs(query.x), query.tol / 256 * scale / scale.max()
    )
    tail_displacement = -3 * jnp.where(is_drifting, query.x - offset, 0)
    # A tail that has underflowed lies along the null-space part of the point itself.
    direction = 0.1 * normalize(make_probe_vector(query.x, 1000))
    direction += jnp.where(response.is_saturated, normalize(query.x / scale), 0)
    rayleigh_bound = norm(step) / dot(normalize(step), response.grad)
    return state._replace(
        stage=stage,
        displacement=jnp.select(
            [stage == Stage.NEWTON.value, stage == Stage.PROBE_TAIL.value],
            [jitter * make_probe_vector(query.x, count), tail_displacement],
        ),
        rhs=jnp.where(stage == Stage.MULTIPLY.value, direction, 0),
        offset=offset,
        change=change,
        steady_counts=steady_counts,
        direction=direction,
        center_value=response.value,
        value_noise=REMAINDER_FACTOR * jnp.abs(dot(response.grad, step)),
        matrix_norm=matrix_norm,
        inverse_curvature=jnp.where(count == 1, rayleigh_bound, state.inverse_curvature),
        product_budget=product_budget,
        is_solved=is_solved,
        needs_null_space=~is_exact | solve.is_blocked,
        is_settled=is_settled,
        is_saturated=response.is_saturated,
        is_head_saturated=jnp.where(
            count == 1, response.is_head_saturated, state.is_head_saturated
        ),
        decrement=jnp.where(count == 1, dot(response.grad, step), state.decrement),
    )


def is_near(query: Query, offset: Array) -> Array:
    return jnp.all(jnp.abs(offset) <= query.radius)


def estimate_gradient_noise(query: Query, scale: Array, matrix_norm: Array, value: Array) -> Array:
    terms = matrix_norm * norm(query.x / scale) + jnp.sqrt(matrix_norm * jnp.abs(value))
    return 8 * query.epsilon * terms


def is_solve_exact(query: Query, state: CheckState, result: CGResult) -> Array:
    """Whether no direction, however weakly curved, can hide a distance that matters."""
    scale = state.equilibration.scale
    weakest = jnp.maximum(query.epsilon, query.floor * jnp.min(scale) ** 2 / REMAINDER_FACTOR)
    is_small = result.residual_norm <= weakest * jnp.min(query.radius / scale)
    return is_small & _do_rows_agree(query, state, result)


def _do_rows_agree(query: Query, state: CheckState, result: CGResult) -> Array:
    # A slope along a coordinate with no curvature is too faint for a norm, but shows here.
    scale, row_norms, _, _ = state.equilibration
    return jnp.all(jnp.abs(result.residual) <= query.radius / scale * row_norms)
