"""The Hessian of a loss as an operator on flat vectors."""

from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from .._core import validation
from .._core.dtypes import PyTree, cast_result, upcast
from .._core.objective import Loss, Objective, linearize_gradient
from .._core.sharding import get_varying_axes, mark_varying
from .._core.tree_math import has_nan
from .._linalg.conjugate_gradient import Matvec


def linearize_hessian(loss: Loss, params: PyTree) -> Matvec:
    """The product with the Hessian. The forward pass runs here, once for all products."""
    *_, multiply = linearize_gradient(loss, params)

    def match_axes(tangent: Array, primal: Array) -> Array:
        # Under `shard_map`, a start vector is the same on all shards, where `params` may vary.
        return mark_varying(tangent, get_varying_axes(primal))

    return lambda tangent: multiply(jax.tree.map(match_axes, tangent, params))


def build_hessian_operator(objective: Objective, params: PyTree) -> tuple[Partial, Array]:
    """Return the operator of `_linalg.eigenvalues`, and `params` as a vector of its dtype."""
    flat_objective, vector = objective.flatten(upcast(params))
    return Partial(linearize_hessian, flat_objective, vector), vector


def finalize_result(value: Array, params: PyTree) -> Array:
    """Cast to the dtype of `params`, and propagate their NaN, which a constant Hessian drops."""
    return cast_result(validation.nan_unless(~has_nan(params), value), params)


def validate_max_iterations(max_iterations: Any) -> int:
    return validation.validate_count("max_iterations", max_iterations, minimum=1, maximum=10**6)
