"""The loop that evaluates each stage's request, and the conclusion from its last state."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.control_flow import switch, while_loop
from ..._core.objective import Loss, linearize_gradient
from ..._core.tree_math import dot, max_abs, norm, select_tree
from ..._linalg.conjugate_gradient import CGResult, solve_by_conjugate_gradient
from ..saturation import detect_saturation, has_exponentials
from .newton import equilibrate, is_near, is_solve_exact, take_newton_step
from .null_space import measure_curvature, multiply_direction, project_direction
from .probes import probe_nearby, probe_tail
from .state import CheckState, Query, Response, Stage, init_check


class MinimumEvidence(NamedTuple):
    offset: Array  # The point minus the estimated stationary point.
    distance: Array  # The offset's largest coordinate, or infinity if there is no estimate.
    is_minimum: Array  # A minimiser lies within the tolerance.
    is_saddle: Array  # A stationary point does, and a point near that is lower.
    is_flat: Array  # The Hessian there is singular.
    is_tail: Array  # The loss falls along a tail that has no minimiser.
    condition: Array  # A lower bound on the Hessian's condition number.


class _Attempt(NamedTuple):
    is_needed: Array
    reference_scale: Array  # The scale of the attempt before, or zeros.
    evidence: MinimumEvidence


def check_minimum(
    loss: Loss,
    x: Array,
    tol: Array,
    epsilon: float,
    curvature_floor: Array | None = None,
    *,
    product_budget: Any = 0,
    is_requested: Any = True,
) -> MinimumEvidence:
    """Look for a minimiser of a function of a vector within `tol`, and a few ulps, of `x`.

    Args:
        curvature_floor: For a loss that is known to be convex, a lower bound on its curvature.
        product_budget: Hessian products to spend after the distance is known to exceed `tol`.
        is_requested: Under `vmap`, false for members that must not prolong the loop.
    """
    floor = jnp.asarray(0 if curvature_floor is None else curvature_floor).astype(x.dtype)
    radius = compute_search_radius(x, tol, epsilon)
    query = Query(loss, x, tol, radius, epsilon, curvature_floor is not None, floor)

    def attempt(last: _Attempt) -> _Attempt:
        start = init_check(query, product_budget, last.is_needed, last.reference_scale)
        end = while_loop(
            lambda state: state.stage != Stage.DONE.value, functools.partial(_step, query), start
        )
        evidence, is_retry = _conclude(query, end), start.is_retry
        is_accepted = ~is_retry | (evidence.is_minimum & end.is_curved & end.is_at_noise_floor)
        is_needed = ~is_retry & _may_be_on_manifold(query, end, evidence)
        evidence = select_tree(is_accepted, evidence, last.evidence)
        return _Attempt(is_needed, end.equilibration.scale, evidence)

    no, unknown = jnp.array(False), jnp.full((), jnp.inf, x.dtype)
    no_evidence = MinimumEvidence(
        jnp.zeros_like(x), unknown, no, no, no, no, jnp.ones_like(unknown)
    )
    first = _Attempt(jnp.asarray(is_requested), jnp.zeros_like(x), no_evidence)
    return while_loop(lambda last: last.is_needed, attempt, first).evidence


def compute_search_radius(x: Array, tol: Array, epsilon: float) -> Array:
    """For each coordinate, the distance within which a minimiser counts as reached."""
    return jnp.maximum(tol + 2 * epsilon * jnp.abs(x), jnp.finfo(x.dtype).tiny)


def _step(query: Query, state: CheckState) -> CheckState:
    handlers = [
        equilibrate,
        take_newton_step,
        multiply_direction,
        project_direction,
        measure_curvature,
        probe_nearby,
        probe_tail,
    ]
    branches = [functools.partial(handler, query) for handler in handlers]
    following = switch(state.stage, branches, state, _evaluate(query, state))
    # MULTIPLY and PROJECT alternate, and share a count.
    stages = jnp.stack([state.stage, following.stage])
    is_projecting = (stages == Stage.MULTIPLY.value) | (stages == Stage.PROJECT.value)
    is_same = (following.stage == state.stage) | is_projecting.all()
    return following._replace(evaluation_count=jnp.where(is_same, state.evaluation_count + 1, 0))


def _evaluate(query: Query, state: CheckState) -> Response:
    scale, point = state.equilibration.scale, query.x - state.offset + state.displacement
    value, grad, multiply = linearize_gradient(query.loss, point)
    is_newton = state.stage == Stage.NEWTON.value
    is_projection = state.stage == Stage.PROJECT.value
    rhs = jnp.where(is_newton, scale * grad, state.rhs)
    newton_tolerance = query.epsilon * norm(rhs)
    projection_tolerance = query.epsilon / 16 * norm(state.direction)

    def should_stop(result: CGResult) -> Array:
        is_far = max_abs((state.offset + scale * result.solution) / query.radius) > 2
        is_over_budget = is_far & (result.iteration_count >= state.product_budget)
        # A steep tail shows in steps far shorter than the tolerance.
        is_accurate = (result.residual_norm <= newton_tolerance) | (query.floor > 0)
        return jnp.select(
            [is_newton, is_projection],
            [
                (is_solve_exact(query, state, result) & is_accurate) | is_over_budget,
                result.residual_norm <= projection_tolerance,
            ],
            result.iteration_count > 0,
        )

    # Another gain gives the same product with other rounding errors.
    is_measuring = state.stage == Stage.MEASURE_CURVATURE.value
    gain = 1 + jnp.where(is_measuring, state.evaluation_count, 0).astype(scale.dtype) / 7.3
    solve = solve_by_conjugate_gradient(
        lambda vector: scale * multiply(gain * scale * vector) / gain,
        rhs,
        query.epsilon,
        should_stop,
    )
    anywhere, in_head = detect_saturation(query.loss, point)
    is_saturated = jnp.where(state.is_retry, in_head, anywhere)
    product = solve.product * max_abs(rhs)
    return Response(point, value.astype(point.dtype), grad, solve, product, is_saturated, in_head)


def _conclude(query: Query, state: CheckState) -> MinimumEvidence:
    low, high = state.curvature_range
    noise = 4 * (high - low) + query.epsilon**1.5 * state.matrix_norm
    is_straight = state.is_flat & ~state.is_curved
    is_saddle = state.is_settled & (state.is_saddle | (is_straight & (high < -noise)))
    is_saddle &= not query.is_convex
    is_unresolved = (is_straight & ((low > noise) | state.is_stretched)) | (
        state.needs_null_space & ~state.is_flat
    )
    # At the very end of a tail, the gradient underflows just before the curvature does.
    scale, row_norms, _, _ = state.equilibration
    has_underflow = (row_norms > 0) & (
        query.radius / scale / scale < 16 * jnp.finfo(scale.dtype).tiny
    )
    is_tail = state.is_tail | (state.is_saturated & has_underflow.any() & (query.tol > 0))
    is_minimum = state.is_settled & ~(is_saddle | is_unresolved | is_tail)
    is_within_radius = is_near(query, state.offset)
    is_known = ~is_tail & (~is_within_radius | (state.is_solved & (is_saddle | ~is_unresolved)))
    return MinimumEvidence(
        state.offset,
        jnp.where(is_known, max_abs(state.offset), jnp.inf),
        is_minimum,
        is_saddle & ~is_tail,
        state.is_flat,
        is_tail & has_exponentials(query.loss, query.x),  # At a kink, Newton steps drift too.
        jnp.fmax(state.largest_curvature * state.inverse_curvature, 1),
    )


def _may_be_on_manifold(query: Query, state: CheckState, evidence: MinimumEvidence) -> Array:
    scale = state.equilibration.scale
    has_weak_rows = (scale.max() > 4 * scale.min()) | evidence.is_tail
    is_low = state.decrement <= state.largest_curvature * dot(query.radius, query.radius)
    is_decided = evidence.is_minimum | evidence.is_saddle | state.is_head_saturated
    return has_weak_rows & is_low & ~is_decided & (not query.is_convex)
