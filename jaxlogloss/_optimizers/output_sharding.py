"""Giving updates and states the sharding of the parameters, which flattening loses."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import reshard

from .._core.dtypes import PyTree


def shard_like(params: PyTree, tree: PyTree) -> PyTree:
    """Return `tree` with each leaf sharded as its parameter is."""
    return jax.tree.map(_shard_leaf, params, tree)


def _shard_leaf(param: Array, leaf: Array) -> Array:
    sharding = jax.typeof(param).sharding
    if sharding.mesh.empty or sharding.mesh.manual_axes:
        return leaf
    if sharding.mesh.explicit_axes and isinstance(leaf, jax.core.Tracer):
        return reshard(leaf, sharding)
    if isinstance(param, jax.core.Tracer):
        # The compiler gives the operands of an elementwise operation one sharding.
        return jnp.where(False, param.astype(leaf.dtype), leaf)
    return jax.device_put(leaf, param.sharding)
