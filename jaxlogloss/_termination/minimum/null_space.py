"""The stages that look for a flat or downward direction of the Hessian."""

import jax.numpy as jnp

from ..._core.tree_math import make_probe_vector, norm, select_tree
from .newton import estimate_gradient_noise
from .probes import start_probing
from .state import CheckState, Query, Response, Stage, select_stage

_MAX_PROJECTIONS = 3
_CURVATURE_SAMPLES = 8
_RESOLVED_CURVATURE = 256  # In epsilons of the Hessian's norm.


def multiply_direction(query: Query, state: CheckState, response: Response) -> CheckState:
    noise = estimate_gradient_noise(query, state.reference_scale, state.matrix_norm, response.value)
    return state._replace(
        stage=jnp.int32(Stage.PROJECT),
        rhs=response.product,
        center_value=response.value,
        is_at_noise_floor=norm(state.reference_scale * response.grad) <= noise,
    )


def project_direction(query: Query, state: CheckState, response: Response) -> CheckState:
    solve = response.solve
    matrix_norm = jnp.maximum(state.matrix_norm, solve.matrix_norm)
    is_negative = solve.curvature < -_RESOLVED_CURVATURE * query.epsilon * matrix_norm
    direction = jnp.where(is_negative, solve.direction, state.direction - solve.solution)
    is_definite = norm(direction) < 1e-4 / query.x.size**0.5
    is_last = state.evaluation_count >= 2 * _MAX_PROJECTIONS - 1
    # Newton's method also settles, linearly, on an inflection point: probe along its path.
    path = state.change / state.equilibration.scale
    path = jnp.where(jnp.any(path != 0), path, make_probe_vector(query.x))
    state = state._replace(
        direction=jnp.where(is_definite, path, direction),
        matrix_norm=matrix_norm,
        is_negative=is_negative,
        is_flat=is_last & ~is_definite & ~is_negative,
    )
    stage = select_stage((state.is_flat, Stage.MEASURE_CURVATURE), default=Stage.MULTIPLY)
    projecting = state._replace(stage=stage, rhs=direction)
    return select_tree(is_definite | is_negative, start_probing(query, state), projecting)


def measure_curvature(query: Query, state: CheckState, response: Response) -> CheckState:
    """Rounding noise differs among the measurements, and curvature does not."""
    curvature, (low, high) = response.solve.curvature, state.curvature_range
    extremes = jnp.stack([jnp.minimum(low, curvature), jnp.maximum(high, curvature)])
    # Curvatures of both signs may cancel in the Rayleigh quotient, and not in the product.
    rounding = 4 * query.epsilon * state.matrix_norm * norm(state.rhs)
    is_first = state.evaluation_count == 0
    state = state._replace(
        is_stretched=jnp.where(is_first, norm(response.product) > rounding, state.is_stretched),
        curvature_range=jnp.where(is_first, curvature, extremes),
    )
    is_last = state.evaluation_count >= _CURVATURE_SAMPLES - 1
    return select_tree(is_last, start_probing(query, state), state)
