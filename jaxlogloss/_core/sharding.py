"""Running the library's algorithms on sharded input.

They flatten and index freely, which explicit mesh axes forbid. So they run with automatic axes,
where the compiler propagates the sharding, and users' functions run with the axes they came with.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, reshard, use_abstract_mesh

from .dtypes import PyTree, is_cpu_default

Shardings = tuple[Any, ...]  # One `NamedSharding` for each leaf.


def get_explicit_shardings(tree: PyTree) -> Shardings | None:
    """Each leaf's sharding, or `None` if no leaf is split along an explicit axis."""
    types = [jax.typeof(x) if isinstance(x, jax.Array) else None for x in jax.tree.leaves(tree)]
    mesh = next((x.sharding.mesh for x in types if x is not None and any(x.sharding.spec)), None)
    if mesh is None:
        return None
    specs = (PartitionSpec() if x is None else x.sharding.spec for x in types)
    return tuple(NamedSharding(mesh, spec) for spec in specs)


def is_on_accelerator(tree: PyTree) -> bool:
    """Whether a computation on `tree` runs on a GPU or TPU, where a loop iteration is a launch."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.devices())).platform != "cpu"
    return not is_cpu_default()


def jit_with_auto_axes(
    function: Callable[..., Any], static_argnums: Sequence[int] = (), **options: Any
) -> Any:
    """`jax.jit` for an entry point. An output takes the sharding of the last input of its shape."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        dynamic = {i: x for i, x in enumerate(arguments) if i not in static_argnums}
        shardings = get_explicit_shardings(dynamic)
        if shardings is None:
            return function(*arguments)
        mesh = shardings[0].mesh
        inputs = zip(jax.tree.leaves(dynamic), shardings, strict=True)
        specs = {x.shape: sharding.spec for x, sharding in inputs if any(sharding.spec)}
        with use_abstract_mesh(_make_automatic(mesh)):
            dynamic = reshard(dynamic, PartitionSpec())  # Changes the type, and moves no data.
            outputs = function(*(dynamic.get(i, x) for i, x in enumerate(arguments)))

        def restore_sharding(output: Any) -> Any:
            rank = next((i for i in range(output.ndim) if output.shape[i:] in specs), 0)
            spec = PartitionSpec(*[None] * rank, *specs.get(output.shape[rank:], ()))
            return reshard(output, NamedSharding(mesh, spec))

        return jax.tree.map(restore_sharding, outputs)

    return jax.jit(call, static_argnums=static_argnums, **options)


def call_with_explicit_axes(
    function: Callable[..., Any], shardings: Shardings | None, *arguments: PyTree
) -> PyTree:
    """Call `function` with the `shardings` that its arguments' leaves had at the entry point."""
    outer_mesh = jax.sharding.get_abstract_mesh()
    if shardings is None or outer_mesh != _make_automatic(shardings[0].mesh):
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    with use_abstract_mesh(shardings[0].mesh):
        outputs = function(*jax.tree.unflatten(structure, reshard(leaves, list(shardings))))
    return reshard(outputs, PartitionSpec())


def match_carry_types[Carry](body: Callable[[Carry], Carry], start: Carry) -> Carry:
    """Under `shard_map`, mark as varying each leaf of `start` that `body` makes vary."""
    while jax.sharding.get_abstract_mesh().manual_axes:
        output_types = jax.make_jaxpr(body)(start).out_avals
        leaves, structure = jax.tree.flatten(start)
        axes = [x.manual_axis_type.varying for x in output_types]
        marked = list(map(mark_varying, leaves, axes))
        if all(new is old for new, old in zip(marked, leaves, strict=True)):
            break
        start = jax.tree.unflatten(structure, marked)
    return start


def mark_like[Tree](example: Tree, tree: Tree) -> Tree:
    """Mark each leaf as varying along the axes that its counterpart in `example` varies along."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    return jax.tree.map(lambda x, y: mark_varying(y, get_varying_axes(x)), example, tree)


def get_varying_axes(tree: PyTree) -> frozenset[Any]:
    leaves = jax.tree.leaves(tree)
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in leaves))


def mark_varying(array: Any, axes: frozenset[Any]) -> Any:
    missing = axes - get_varying_axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def _make_automatic(mesh: Any) -> Any:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
