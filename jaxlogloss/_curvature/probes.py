"""Random sign vectors for the stochastic estimators."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core import validation
from .._core.dtypes import PyTree, is_key
from .._core.tree_math import make_probe_vector

_MAX_BATCH_SIZE = 8
_MAX_BATCH_ENTRIES = 2**17  # A larger product is efficient without a batch.


def validate_key(key: Any) -> Array | None:
    """Accept `None`, one typed key, or the raw data of one key."""
    if key is None:
        return None
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    if not (isinstance(key, jax.Array) and is_key(key.dtype)):
        raise TypeError(
            f"key must be a PRNG key such as jax.random.key(0), got {validation.format_value(key)}"
        )
    return validation.validate_shape("key", key, ())


def map_sign_vectors(
    function: Callable[[Array], PyTree], like: Array, key: Array | None, count: int
) -> PyTree:
    """Stack the results of `function` on `count` Rademacher vectors, made one batch at a time."""
    seeds = jnp.arange(count, dtype=jnp.uint32)
    if key is not None:
        seeds += jax.random.bits(key, dtype=jnp.uint32)

    def evaluate(seed: Array) -> PyTree:
        return function(jnp.where(make_probe_vector(like, seed) < 0, -1, jnp.ones_like(like)))

    # A remainder batch would add a second copy of `function` to the program.
    max_size = min(_MAX_BATCH_SIZE, max(_MAX_BATCH_ENTRIES // like.size, 1))
    batch_size = max(size for size in range(1, max_size + 1) if count % size == 0)
    return jax.lax.map(evaluate, seeds, batch_size=batch_size if batch_size > 1 else None)
