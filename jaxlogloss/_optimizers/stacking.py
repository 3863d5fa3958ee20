"""Stacking the small leaves of a pytree, so that arithmetic on them takes few kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core.dtypes import PyTree

_MAX_STACKED_SIZE = 2**15  # Above it, copying a leaf takes longer than launching its kernels.


@dataclasses.dataclass(frozen=True)
class StackLayout:
    """The leaf indices in each stack. A leaf that is alone in its stack is not copied."""

    structure: Any
    groups: list[list[int]]

    def stack(self, tree: PyTree) -> list[Array]:
        leaves = self.structure.flatten_up_to(tree)
        return [jnp.stack([leaves[index] for index in group]) for group in self.groups]

    def unstack(self, stacks: list[Array]) -> PyTree:
        leaves = {
            index: leaf
            for group, stack in zip(self.groups, stacks, strict=True)
            for index, leaf in zip(group, jnp.unstack(stack), strict=True)
        }
        return self.structure.unflatten(leaves[index] for index in range(len(leaves)))


def plan_stacks(*trees: PyTree) -> StackLayout:
    """Group the leaves whose shape and dtype agree in each of the `trees`."""
    groups: dict[Any, list[int]] = {}
    for index, leaves in enumerate(zip(*map(jax.tree.leaves, trees), strict=True)):
        is_small = leaves[0].size <= _MAX_STACKED_SIZE
        # Leaves of one shape may be sharded differently, which automatic axes do not reveal.
        can_stack = is_small and not jax.typeof(leaves[0]).sharding.mesh.auto_axes
        key = tuple((leaf.shape, leaf.dtype) for leaf in leaves) if can_stack else index
        groups.setdefault(key, []).append(index)
    return StackLayout(jax.tree.structure(trees[0]), list(groups.values()))
