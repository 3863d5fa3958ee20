"""Loops and branches that stay cheap under `vmap` and well typed under `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from .sharding import get_varying_axes, mark_like, mark_varying, match_carry_types


def while_loop[Carry](
    condition: Callable[[Carry], Array], body: Callable[[Carry], Carry], start: Carry
) -> Carry:
    start = match_carry_types(body, start)
    return jax.lax.while_loop(condition, lambda carry: mark_like(carry, body(carry)), start)


def fori_loop[Carry](
    count: Any, body: Callable[[Array, Carry], Carry], start: Carry, unroll: int | None = None
) -> Carry:
    start = match_carry_types(lambda carry: body(jnp.int32(0), carry), start)
    return jax.lax.fori_loop(0, count, body, start, unroll=unroll)


def scan[Carry](
    body: Callable[[Carry], tuple[Carry, Any]], start: Carry, length: int, unroll: int = 1
) -> tuple[Carry, Any]:
    start = match_carry_types(lambda carry: body(carry)[0], start)
    return jax.lax.scan(lambda carry, _: body(carry), start, length=length, unroll=unroll)


def switch[Result](
    index: Array, branches: Sequence[Callable[..., Result]], *operands: Any
) -> Result:
    """Under `shard_map`, every output varies along the axes that any operand varies along."""
    mark = functools.partial(mark_varying, axes=get_varying_axes((index, operands)))
    marked = [lambda *x, branch=branch: jax.tree.map(mark, branch(*x)) for branch in branches]
    return jax.lax.switch(index, marked, *operands)


def run_if_any[Result](is_needed: Array, compute: Callable[[], Result], default: Result) -> Result:
    """Like `lax.cond`, but under `vmap` it still skips the work when no member needs it."""
    return while_loop(
        lambda carry: carry[0], lambda _: (jnp.array(False), compute()), (is_needed, default)
    )[1]


@custom_vmap
def max_over_batch(value: Array) -> Array:
    """The maximum over every enclosing `vmap`, as one value that all members share.

    A loop with such a predicate needs no per-member select of its carry.
    """
    return value


@max_over_batch.def_vmap
def _reduce_batch(_: int, is_batched: list[bool], value: Array) -> tuple[Array, bool]:
    return max_over_batch(jnp.max(value, axis=0) if is_batched[0] else value), False
