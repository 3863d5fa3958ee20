"""Pytree arithmetic that Optax's tree utilities lack."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .dtypes import PyTree, get_working_dtype, is_floating, upcast

_MANY_LEAVES = 8


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class VectorLayout:
    """Where each leaf of a pytree lies in one flat vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]

    def unflatten(self, vector: Array) -> PyTree:
        sizes = [math.prod(shape) for shape in self.shapes]
        parts = jax.lax.split(vector, sizes) if len(sizes) > 1 else [vector]
        leaves = [
            part.reshape(shape).astype(dtype)
            for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True)
        ]
        if len(leaves) > _MANY_LEAVES:
            # XLA compiles equal layers once, unless it fuses each one's own slice into them.
            leaves = jax.lax.optimization_barrier(leaves)
        return self.structure.unflatten(leaves)


def count_entries(tree: PyTree) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(tree))


def get_layout(tree: PyTree) -> VectorLayout:
    leaves, structure = jax.tree.flatten(tree)
    return VectorLayout(structure, tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves))


def flatten(tree: PyTree) -> Array:
    """All leaves as one vector in the working dtype. `get_layout(tree).unflatten` reverses it."""
    dtype = get_working_dtype(tree)
    parts = [jax.lax.reshape(x.astype(dtype), (x.size,)) for x in jax.tree.leaves(tree)]
    return jax.lax.concatenate(parts, 0) if len(parts) > 1 else parts[0]


def max_abs(tree: PyTree) -> Array:
    """The largest magnitude, which is not finite if any entry is not."""

    def get_magnitude(leaf: Array) -> Array:
        # On the CPU, XLA's maximum of a large array skips NaN.
        return jnp.abs(leaf) if leaf.size == 1 else jnp.where(jnp.isnan(leaf), jnp.inf, abs(leaf))

    leaves = [leaf for leaf in jax.tree.leaves(upcast(tree)) if leaf.size]
    return _reduce_leaves(jnp.max, map(get_magnitude, leaves))


def dot(left: PyTree, right: PyTree) -> Array:
    # XLA sums in a tree, which keeps float32 accurate over millions of terms; its `dot` does not.
    return _reduce_leaves(jnp.sum, jax.tree.leaves(optax.tree.mul(left, right)))


def norm(tree: PyTree) -> Array:
    """The Euclidean norm, even where its square would overflow or underflow."""
    if count_entries(tree) == 1:
        return max_abs(tree)
    scale = replace_zero(jax.lax.stop_gradient(max_abs(tree)))
    scaled = divide(tree, scale)
    return scale * jnp.sqrt(dot(scaled, scaled))


def normalize(tree: PyTree) -> PyTree:
    return divide(tree, replace_zero(norm(tree)))


def divide(tree: PyTree, divisor: Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf / divisor, tree)


def replace_zero(divisor: Array) -> Array:
    """Replace 0 by 1, so that dividing a zero by it gives 0 and not NaN."""
    return jnp.where(divisor == 0, 1, divisor)


def select_tree(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(condition, x, y), if_true, if_false)


def has_nan(tree: PyTree) -> Array:
    leaves = filter(is_floating, jax.tree.leaves(tree))
    # On the CPU, a sum takes half the time of `any`.
    return jnp.any(jnp.array([jnp.isnan(jnp.abs(leaf).sum()) for leaf in leaves], dtype=bool))


def hash_integers(bits: Array) -> Array:
    """MurmurHash3's 32-bit finaliser, which compiles and runs far faster than `jax.random`."""
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        bits = (bits ^ bits >> shift) * jnp.uint32(factor)
    return bits ^ bits >> 16


def make_probe_vector(like: Array, seed: Any = 0) -> Array:
    """A reproducible pseudo-random array with entries in (-1, 1)."""
    index = jnp.arange(like.size, dtype=jnp.uint32).reshape(like.shape)
    bits = index + (jnp.asarray(seed).astype(jnp.uint32) + 1) * jnp.uint32(0x9E3779B9)
    return hash_integers(bits).astype(like.dtype) * 2.0**-31 - 1


def _reduce_leaves(reduction: Callable[[Array], Array], leaves: Iterable[Array]) -> Array:
    results = list(map(reduction, leaves))
    if len(results) == 1:
        return results[0]
    # Or XLA makes this a chain of scalar operations, and copies it into every leaf that uses it.
    return reduction(jax.lax.optimization_barrier(jnp.stack(results)))
