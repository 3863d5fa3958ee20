"""The trace of a loss's Hessian, by Hutchinson's estimator."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core import validation
from .._core.dtypes import PyTree, upcast, use_full_precision
from .._core.objective import Loss, Objective, build_objective
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import dot, flatten, get_layout, norm
from .hessian import finalize_result, linearize_hessian
from .probes import map_sign_vectors, validate_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HessianTrace:
    """What `estimate_hessian_trace` returns.

    Attributes:
        trace: An unbiased estimate of the sum of the Hessian's eigenvalues.
        standard_error: The standard deviation of that estimate, as estimated from the samples.
        per_leaf: The trace of each leaf's diagonal block, as a pytree. They sum to `trace`.
        per_leaf_standard_error: The standard error of each of those.
    """

    trace: Array
    standard_error: Array
    per_leaf: PyTree
    per_leaf_standard_error: PyTree


def estimate_hessian_trace(
    loss: Loss, params: PyTree, *, key: Any = None, sample_count: int = 100
) -> HessianTrace:
    """The trace of the Hessian at `params`, in total and for each leaf. It is differentiable.

    Args:
        key: A PRNG key. Without one, every call uses the same random vectors.
        sample_count: The number of Hessian products, at least 2. The error falls with its square
            root. With no more parameters than this, the trace is exact.

    >>> result = estimate_hessian_trace(lambda w: w[0] ** 2 + 3 * w[1] ** 2, [0.0, 0.0])
    >>> print(result.trace, result.standard_error)
    8.0 0.0
    """
    sample_count = validation.validate_count("sample_count", sample_count, minimum=2, maximum=10**6)
    key = validate_key(key)
    return _estimate_trace(*build_objective(loss, params, upcast=True), key, sample_count)


@partial(jit_with_auto_axes, static_argnums=(3,))
def _estimate_trace(
    objective: Objective, params: PyTree, key: Array | None, sample_count: int
) -> HessianTrace:
    point = upcast(params)
    layout, like = get_layout(point), flatten(point)

    with use_full_precision():
        matvec = linearize_hessian(objective, point)

        def compute_quadratic_form(vector: Array) -> Array:
            """The total, followed by each leaf's term."""
            probe = layout.unflatten(vector)
            terms = jnp.stack(jax.tree.leaves(jax.tree.map(dot, probe, matvec(probe))))
            return jnp.append(terms.sum(), terms)

        if like.size <= sample_count:
            means = jax.lax.map(
                lambda index: compute_quadratic_form(jnp.zeros_like(like).at[index].set(1)),
                jnp.arange(like.size),
            ).sum(axis=0)
            errors = 0 * abs(means)
        else:
            samples = map_sign_vectors(compute_quadratic_form, like, key, sample_count)
            means = samples.mean(axis=0)
            deviations = jax.vmap(norm, in_axes=1)(samples - means[None])
            errors = deviations / math.sqrt(sample_count * (sample_count - 1))

    trace, *leaf_traces = jnp.unstack(finalize_result(means, params))
    error, *leaf_errors = jnp.unstack(finalize_result(errors, params))
    return HessianTrace(trace, error, *map(layout.structure.unflatten, (leaf_traces, leaf_errors)))
