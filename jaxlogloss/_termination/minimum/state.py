"""What the stages of the minimum check share."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.objective import Loss
from ..._linalg.conjugate_gradient import CGResult
from ..._linalg.equilibration import (
    Equilibration,
    get_equilibration_probe,
    init_equilibration,
)

REMAINDER_FACTOR = 16  # Newton steps still to come sum to less than this many times the last one.


class Query(NamedTuple):
    """Does a minimiser of `loss` lie within `radius` of `x`, in every coordinate?"""

    loss: Loss
    x: Array
    tol: Array
    radius: Array
    epsilon: float
    is_convex: bool
    floor: Array  # A lower bound on a convex loss's curvature, and otherwise 0.


class Stage(enum.IntEnum):
    EQUILIBRATE = 0
    NEWTON = 1
    MULTIPLY = 2
    PROJECT = 3
    MEASURE_CURVATURE = 4
    PROBE_NEARBY = 5
    PROBE_TAIL = 6
    DONE = 7


class CheckState(NamedTuple):
    """`displacement` and `rhs` are the request for the next evaluation. `rhs` is scaled."""

    stage: Array
    evaluation_count: Array  # In this stage.
    displacement: Array  # From the estimated stationary point.
    rhs: Array
    equilibration: Equilibration
    reference_scale: Array  # In a retry, the scale that the first attempt found.
    offset: Array
    change: Array  # In `offset`, by the last Newton step.
    steady_counts: Array  # For each coordinate: Newton steps in a row of one length and sign.
    direction: Array  # Scaled. What remains of the vector that is being projected.
    center_value: Array
    value_noise: Array
    decrement: Array  # Twice the decrease in the loss that the first Newton step predicts.
    matrix_norm: Array  # Of the scaled Hessian.
    largest_curvature: Array  # Of the Hessian itself: a lower bound.
    inverse_curvature: Array  # A lower bound on the norm of its inverse.
    curvature_range: Array  # The least and the greatest measurement along `direction`.
    first_probe: Array  # The rise and the outward slope on the first side.
    product_budget: Array
    is_solved: Array  # The last Newton step accounts for the whole gradient.
    needs_null_space: Array  # It does so only if the Hessian is singular.
    is_settled: Array
    is_retry: Array
    is_at_noise_floor: Array  # In `reference_scale`, the gradient is rounding noise.
    is_saturated: Array
    is_head_saturated: Array
    is_flat: Array
    is_negative: Array
    is_stretched: Array  # The Hessian does not send `direction` to zero, to within rounding.
    is_curved: Array  # `direction` is tangent to a curved manifold of minimisers.
    is_saddle: Array
    is_tail: Array


class Response(NamedTuple):
    point: Array
    value: Array
    grad: Array
    solve: CGResult
    product: Array  # The scaled Hessian times `rhs`, in the stages that take one iteration.
    is_saturated: Array
    is_head_saturated: Array


def select_stage(*choices: tuple[Array, Stage], default: Stage) -> Array:
    conditions, stages = zip(*choices, strict=True)
    return jnp.select(conditions, [jnp.int32(x) for x in stages], jnp.int32(default))


def init_check(
    query: Query, product_budget: Any, is_requested: Array, reference_scale: Array
) -> CheckState:
    zeros, zero, no = jnp.zeros_like(query.x), jnp.zeros((), query.x.dtype), jnp.array(False)
    equilibration = init_equilibration(query.x)
    stage = select_stage((is_requested, Stage.EQUILIBRATE), default=Stage.DONE)
    flags = {name: no for name in CheckState._fields if name.startswith(("is_", "needs_"))}
    flags["is_retry"] = jnp.any(reference_scale != 0)
    return CheckState(
        stage=stage,
        evaluation_count=jnp.int32(0),
        displacement=zeros,
        rhs=get_equilibration_probe(equilibration),
        equilibration=equilibration,
        reference_scale=reference_scale,
        offset=zeros,
        change=zeros,
        steady_counts=jnp.zeros(query.x.shape, jnp.int8),
        direction=zeros,
        center_value=zero,
        value_noise=zero,
        decrement=zero,
        matrix_norm=zero,
        largest_curvature=zero,
        inverse_curvature=zero,
        curvature_range=jnp.zeros(2, query.x.dtype),
        first_probe=jnp.zeros(2, query.x.dtype),
        product_budget=jnp.asarray(product_budget, jnp.int32),
        **flags,
    )
