"""The step as a dynamical system, on the parameters and the optimizer's state together."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core.dtypes import PyTree, is_floating
from .._core.objective import Objective
from .._core.tree_math import flatten, get_layout, norm, replace_zero
from .adapter import Optimizer, take_step


class Dynamics:
    """The floating leaves form one vector, `start`. The other leaves are the `counters`."""

    def __init__(
        self, objective: Objective, optimizer: Optimizer, params: PyTree, state: PyTree
    ) -> None:
        self._objective = dataclasses.replace(objective, needs_forward_mode=True)
        self._optimizer = optimizer
        leaves, self._structure = jax.tree.flatten((params, state))
        self._is_floating = list(map(is_floating, leaves))
        floats, self.counters = self._partition(leaves)
        self.start, self._layout = flatten(floats), get_layout(floats)

    def propagate_tangent(
        self, x: Array, tangent: Array, counters: Sequence[Array] = (), step: Any = 0
    ) -> tuple[Array, Array, Array, list[Array]]:
        """Return the next point and tangent, the factor by which that grew, and the counters."""

        def advance(x: Array) -> tuple[Array, list[Array]]:
            sources = {True: iter(self._layout.unflatten(x)), False: iter(counters)}
            leaves = [next(sources[flag]) for flag in self._is_floating]
            following = take_step(
                self._objective,
                self._optimizer,
                jnp.int32(step),
                *jax.tree.unflatten(self._structure, leaves),
            )
            floats, next_counters = self._partition(jax.tree.leaves(following[:2]))
            return flatten(floats), next_counters

        x, following, next_counters = jax.jvp(advance, (x,), (tangent,), has_aux=True)
        # An adaptive optimizer's root has no derivative in a coordinate whose moment is zero.
        following = (
            jnp.where(jnp.isnan(following) & jnp.isfinite(x), 0, following)
            if counters
            else following
        )
        return x, following, norm(following) / replace_zero(norm(tangent)), next_counters

    def _partition(self, leaves: list[Array]) -> tuple[list[Array], list[Array]]:
        pairs = list(zip(leaves, self._is_floating, strict=True))
        return [x for x, flag in pairs if flag], [x for x, flag in pairs if not flag]
