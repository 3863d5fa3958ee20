"""Sums over groups of rows that stay accurate in float32, whatever the sizes of the groups."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.tree_math import hash_integers

_MIN_BUCKET_SIZE = 256


class Segments(NamedTuple):
    """A map from rows to groups, as a sequence of index arrays. With none, there is one group.

    A scatter adds one term at a time, which in float32 loses three digits over a million terms.
    So rows map to buckets of bounded size, and buckets map to groups.

    Attributes:
        levels: For each level, the index of each of its elements in the next level.
        sizes: The number of rows in each group.
    """

    levels: tuple[Array, ...]
    sizes: Array

    def gather(self, group_values: Array) -> Array:
        """The value of each row's group. Its transpose is `sum`, so gradients are accurate too."""
        for indices in reversed(self.levels):
            group_values = group_values.at[indices].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )
        return group_values

    def sum(self, values: Array) -> Array:
        """The sum over the rows of each group."""
        if not self.levels:
            return jnp.sum(values, axis=0, keepdims=True)
        for indices, outputs in zip(self.levels, (*self.levels[1:], self.sizes), strict=True):
            values = jax.ops.segment_sum(values, indices, outputs.size)
        return values


def build_segments(groups: Array | None, group_count: int, values: Array) -> Segments:
    """Plan sums of arrays like `values`, where `groups` holds indices below `group_count`."""
    row_count = len(values)
    if groups is None:
        return Segments((), jnp.full(1, row_count))
    sizes = jax.ops.segment_sum(jnp.ones_like(groups), groups, group_count)
    bucket_size = max(_MIN_BUCKET_SIZE, math.isqrt(row_count) // 16)
    if values.dtype == jnp.float64 or row_count <= bucket_size:
        return Segments((groups,), sizes)

    bucket_counts = sizes // bucket_size + 1
    first_buckets = jnp.cumsum(bucket_counts, dtype=jnp.int32) - bucket_counts
    # A hash, so that no periodic order of the rows can fill one bucket of a group.
    hashes = (hash_integers(jnp.arange(row_count, dtype=jnp.uint32)) >> 1).astype(jnp.int32)
    buckets = first_buckets[groups] + jax.lax.rem(hashes, bucket_counts[groups])
    is_first = jnp.zeros(row_count // bucket_size + group_count, jnp.int32).at[first_buckets].set(1)
    return Segments((buckets, jnp.cumsum(is_first, dtype=jnp.int32) - 1), sizes)
