"""The distribution of a Hessian's eigenvalues, by stochastic Lanczos quadrature.

See Ubaru, Chen and Saad (2017).
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core import validation
from .._core.dtypes import PyTree, use_full_precision
from .._core.objective import Loss, Objective, build_objective
from .._core.sharding import jit_with_auto_axes
from .._linalg.dense import build_matrix, decompose_symmetric
from .._linalg.quadrature import compute_quadrature, tridiagonalize
from .hessian import build_hessian_operator, finalize_result
from .probes import map_sign_vectors, validate_key

_MAX_EXACT_SIZE = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HessianDensity:
    """What `estimate_hessian_density` returns: a discrete distribution.

    `sum(weights * f(eigenvalues))` estimates the mean of `f` over the Hessian's eigenvalues.

    Attributes:
        eigenvalues: The quadrature nodes, in ascending order. They lie within the spectrum's range.
        weights: The fraction of the spectrum that each node stands for. They sum to 1.
    """

    eigenvalues: Array
    weights: Array


def estimate_hessian_density(
    loss: Loss, params: PyTree, *, key: Any = None, sample_count: int = 8, step_count: int = 64
) -> HessianDensity:
    """The distribution of the Hessian's eigenvalues at `params`. `plot.hessian_density` draws it.

    It takes `sample_count * step_count` Hessian products. With no more parameters than that, and
    at most 512, the result is the exact spectrum.

    Args:
        key: A PRNG key. Without one, every call uses the same random vectors.
        sample_count: The number of random vectors. The weights' error falls with its square root.
        step_count: The number of nodes for each vector, which sets the resolution.

    >>> density = estimate_hessian_density(lambda w: w[0] ** 2 + 2 * w[1] ** 2, [0.0, 0.0])
    >>> print(density.eigenvalues, density.weights)
    [2. 4.] [0.5 0.5]
    """
    sample_count = validation.validate_count("sample_count", sample_count, minimum=1, maximum=10**4)
    step_count = validation.validate_count("step_count", step_count, minimum=1, maximum=2048)
    key = validate_key(key)
    objective, params = build_objective(loss, params, upcast=True)
    return _estimate_density(objective, params, key, sample_count, step_count)


@partial(jit_with_auto_axes, static_argnums=(3, 4))
def _estimate_density(
    objective: Objective, params: PyTree, key: Array | None, sample_count: int, step_count: int
) -> HessianDensity:
    operator, like = build_hessian_operator(objective, params)

    def compute_nodes_and_weights(matrix: Any) -> tuple[Array, Array]:
        nodes, vectors = compute_quadrature(matrix)
        return nodes, vectors[0] ** 2 / sample_count

    with use_full_precision():
        matvec = operator()
        if like.size <= min(sample_count * step_count, _MAX_EXACT_SIZE):
            nodes, _ = decompose_symmetric(build_matrix(matvec, like))
            weights = jnp.full_like(nodes, 1 / like.size)
        else:
            run_lanczos = partial(tridiagonalize, matvec, step_count=step_count)
            matrices = map_sign_vectors(run_lanczos, like, key, sample_count)
            nodes, weights = jax.lax.map(compute_nodes_and_weights, matrices)
            nodes, weights = jax.lax.sort_key_val(nodes.ravel(), weights.ravel())
    weights = validation.nan_unless(jnp.isfinite(nodes).all(), weights)
    return HessianDensity(finalize_result(nodes, params), finalize_result(weights, params))
