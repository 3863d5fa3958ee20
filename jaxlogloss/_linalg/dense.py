"""Eigenvalues of symmetric matrices that are small enough to form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from .._core.tree_math import max_abs, replace_zero
from .._core.validation import nan_unless
from .conjugate_gradient import Matvec

MAX_DENSE_SIZE = 32  # Up to this size, forming the matrix takes no more products than Lanczos.


def build_matrix(matvec: Matvec, like: Array) -> Array:
    return jax.lax.map(matvec, jnp.eye(like.size, dtype=like.dtype))


def decompose_symmetric(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues in ascending order, and the eigenvectors as columns."""
    scale = replace_zero(max_abs(matrix))
    values, vectors = _call_unbatched_on_cpu(lambda x: tuple(jnp.linalg.eigh(x)), matrix / scale)
    # LAPACK leaves some of its output finite when its input is not.
    is_finite = jnp.isfinite(scale)
    return nan_unless(is_finite, values * scale), nan_unless(is_finite, vectors)


def _call_unbatched_on_cpu(function: Callable[[Array], Any], matrix: Array) -> Any:
    # A batch of LAPACK calls waits for the thread pool that it runs on, and can deadlock it.
    return jax.lax.platform_dependent(matrix, cpu=sequential_vmap(function), default=function)
