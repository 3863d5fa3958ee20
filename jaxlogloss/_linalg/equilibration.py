"""Diagonal scaling of a symmetric matrix from products alone, as an init/step pair.

This is Ruiz's iteration, with each row's norm estimated from random probes. It finds a `scale` for
which the rows of `scale * A * scale` are zero or have a norm of about 1, so that a badly scaled
matrix cannot pass for a singular one.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.tree_math import make_probe_vector, max_abs, replace_zero

_PROBES_PER_ROUND = 4
_MAX_ROUNDS = 8  # Each round halves the logarithm of the imbalance.
_MAX_IMBALANCE = 16


class Equilibration(NamedTuple):
    scale: Array
    row_norms: Array  # Summed over this round's probes. Once done, those of the scaled matrix.
    probe_count: Array
    is_done: Array


def init_equilibration(like: Array) -> Equilibration:
    return Equilibration(jnp.ones_like(like), jnp.zeros_like(like), jnp.int32(0), jnp.array(False))


def get_equilibration_probe(state: Equilibration) -> Array:
    return make_probe_vector(state.scale, state.probe_count)


def step_equilibration(
    state: Equilibration, scaled_product: Array, is_uniform: Any = False
) -> Equilibration:
    """Take in the product of the scaled matrix with `get_equilibration_probe(state)`.

    With `is_uniform`, all rows get one factor, which only normalises the matrix.
    """
    row_norms = state.row_norms + jnp.abs(scaled_product) * (2 / _PROBES_PER_ROUND)
    probe_count = state.probe_count + 1
    is_round_over = probe_count % _PROBES_PER_ROUND == 0

    largest = replace_zero(max_abs(row_norms))
    is_balanced = ~jnp.any((row_norms > 0) & (row_norms < largest / _MAX_IMBALANCE)) | is_uniform
    is_done = is_round_over & (is_balanced | (probe_count >= _PROBES_PER_ROUND * _MAX_ROUNDS))
    # Similar rows share one factor: the probes' noise would break up clusters of eigenvalues.
    is_small = (row_norms > 0) & (row_norms < largest / 4) & ~is_done
    scale = state.scale / jnp.sqrt(jnp.where(is_small, row_norms, largest))
    return Equilibration(
        jnp.where(is_round_over, scale, state.scale),
        jnp.where(is_round_over, jnp.where(is_done, row_norms / largest, 0), row_norms),
        probe_count,
        is_done,
    )
