"""Validating and refining the minimiser that a local analysis is given."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core import validation
from .._core.control_flow import while_loop
from .._core.dtypes import PyTree, get_epsilon, upcast, use_full_precision
from .._core.objective import Objective, build_objective
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import get_layout, max_abs
from .._termination.minimum import check_minimum

OPTIMUM_TOLERANCE = 1e-3  # Relative. A point this close to a minimiser is refined.


def build_objective_at_optimum(loss: Any, optimum: PyTree | None) -> tuple[Objective, Any, Any]:
    """Return the objective, the optimum as given, and the refined optimum in the working dtype."""
    validation.validate_callable("loss", loss)
    if optimum is None:
        if not hasattr(loss, "optimum"):
            raise ValueError("optimum is needed, as this loss has none of its own: try solve")
        objective, params = build_objective(loss, loss.optimum, name="loss.optimum", upcast=True)
        return objective, params, upcast(params)
    objective, params = build_objective(loss, optimum, name="optimum", upcast=True)
    refined, is_minimum = refine_optimum(objective, params)
    if not validation.is_traced(is_minimum) and not is_minimum:
        raise ValueError(
            f"optimum is not a minimum of the loss, got {validation.format_value(optimum)}: "
            "pass the params of a converged solve"
        )
    return objective, params, refined


@jit_with_auto_axes
def refine_optimum(objective: Objective, params: PyTree) -> tuple[PyTree, Array]:
    """The minimiser within `OPTIMUM_TOLERANCE` of `params` or NaN, and whether there is one."""
    point = upcast(params)
    flat_objective, vector = objective.flatten(point)
    tolerance = (OPTIMUM_TOLERANCE + 2 * get_epsilon(params)) * jnp.maximum(1, max_abs(vector))
    with use_full_precision():
        offset, is_found = _find_offset(*jax.lax.stop_gradient((flat_objective, vector, tolerance)))
    return get_layout(point).unflatten(validation.nan_unless(is_found, vector - offset)), is_found


def _find_offset(objective: Objective, vector: Array, tolerance: Array) -> tuple[Array, Array]:
    """`vector` minus a minimiser, and whether that minimiser lies within `tolerance`.

    Beside a curved manifold of minimisers the Hessian is only nearly singular, which can leave the
    check undecided. It is then repeated from its own estimate.
    """

    def check(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        offset, _, attempt_count = carry
        evidence = check_minimum(objective, vector - offset, tolerance, get_epsilon(vector))
        return offset + evidence.offset, evidence.is_minimum, attempt_count + 1

    def is_undecided(carry: tuple[Array, Array, Array]) -> Array:
        offset, is_found, attempt_count = carry
        return ~is_found & (max_abs(offset) <= tolerance) & (attempt_count < 2)

    initial = jnp.zeros_like(vector), jnp.array(False), jnp.int32(0)
    return while_loop(is_undecided, check, initial)[:2]
