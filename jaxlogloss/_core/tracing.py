"""Users' functions as pytrees, so that their data is an argument and is never compiled in.

A pytree that carries all its data is traced once, inside `jit`. Any other function may read values
that have changed, so it is traced in every call, and compiled once for each distinct trace.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

from .closures import find_dependencies
from .dtypes import PyTree, is_floating
from .jaxprs import (
    compute_content_key,
    discharge_references,
    has_user_derivative_rule,
    hash_array,
    hoist_constants,
    make_hashable,
)
from .parameters import find_module_scalars
from .sharding import Shardings, call_with_explicit_axes, get_explicit_shardings, mark_varying

_DATA_TYPES = (float, np.number, np.ndarray, jax.Array)


with jax.core.eval_context():
    _EAGER_TRACE = find_top_trace(())


class Program:
    """The static part of a `StagedFunction`. Programs with equal keys share compiled code."""

    def __init__(
        self, key: Hashable, evaluate: Callable[..., PyTree], has_effects: bool = False
    ) -> None:
        self.key, self.evaluate, self.has_effects, self._hash = (
            key,
            evaluate,
            has_effects,
            hash(key),
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.key == other.key)

    def __repr__(self) -> str:
        return f"Program({self.key})"


# Equal programs are one object, so that `jit` compares them by identity and not by content.
_programs: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StagedFunction:
    """A callable that can be passed to `jit`. Its leaves are all the arrays that it reads."""

    data: list[Any]
    program: Program = dataclasses.field(metadata={"static": True})
    shardings: Shardings | None = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: PyTree) -> PyTree:
        evaluate = functools.partial(_evaluate_program, self.program)
        return call_with_explicit_axes(evaluate, self.shardings, self.data, *arguments)


def is_inside_transformation() -> bool:
    return find_top_trace(()) is not _EAGER_TRACE


def stage_function(adapter: Callable[..., Any], function: Any, *examples: PyTree) -> StagedFunction:
    """Stage `lambda *arguments: adapter(function, *arguments)`, for arguments like `examples`.

    Args:
        adapter: A module-level function with no state.
        function: The user's function.
    """
    leaves, structure = jax.tree.flatten(function)
    is_plain = len(leaves) == 1 and leaves[0] is function
    dependencies = None if is_plain else find_dependencies(function)
    if dependencies and is_inside_transformation():
        dependencies = None  # The user's functions may be new in each trace, or capture tracers.
    # A module may branch on its Python floats, as dropout does.
    if dependencies is None or (float in map(type, leaves) and any(find_module_scalars(function))):
        return trace_function(functools.partial(adapter, function), *examples)

    data = [leaf for leaf in leaves if isinstance(leaf, _DATA_TYPES)]
    static = [None if isinstance(leaf, _DATA_TYPES) else leaf for leaf in leaves]

    def evaluate(data: list[Any], *arguments: PyTree) -> PyTree:
        remaining = iter(data)
        restored = jax.tree.unflatten(
            structure, [next(remaining) if x is None else x for x in static]
        )
        return adapter(restored, *arguments)

    key = (adapter, structure, dependencies, tuple(map(make_hashable, static)))
    program = _programs.get(key) or _programs.setdefault(key, Program(key, evaluate))
    return StagedFunction(data, program, get_explicit_shardings((data, examples)))


def trace_function(function: Callable[..., Any], *examples: PyTree) -> StagedFunction:
    """Trace `function` now. `jax.closure_convert` would omit integers and concrete arrays."""
    # A new lambda, or JAX would return its cached trace of `function`.
    closed_jaxpr, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
    jaxpr, constants = hoist_constants(closed_jaxpr)
    structure = jax.tree.structure(shapes)
    # A captured reference is read now, and writes to it are dropped.
    data = [x[...] if isinstance(x, jax.Ref) else x for x in constants]
    jaxpr = discharge_references(jaxpr)
    variables: Any = jaxpr.invars

    def evaluate(data: list[Any], *arguments: PyTree) -> PyTree:
        inputs = [*data, *jax.tree.leaves(arguments)]
        if jax.sharding.get_abstract_mesh().manual_axes:
            axes = [variable.aval.manual_axis_type.varying for variable in variables]
            inputs = list(map(mark_varying, inputs, axes))
        outputs = jax.core.eval_jaxpr(jaxpr, [], *inputs)
        return jax.tree.unflatten(structure, outputs)

    key: Hashable = (compute_content_key(jaxpr), structure, len(data))
    if has_user_derivative_rule(jaxpr):
        key = (key, _compute_derivative_key(function, examples, shapes, constants))
    program = _programs.setdefault(key, Program(key, evaluate, bool(jaxpr.effects)))
    return StagedFunction(data, program, get_explicit_shardings((data, examples)))


def _compute_derivative_key(
    function: Callable[..., Any], examples: Any, output: PyTree, primal_constants: Any
) -> Hashable:
    """Values that only a custom derivative rule reads appear in the trace of the gradient."""
    if getattr(output, "shape", None) != () or not is_floating(output):
        return None
    if not all(map(is_floating, jax.tree.leaves(examples[0]))):
        return None
    jaxpr, constants = hoist_constants(jax.make_jaxpr(jax.grad(function))(*examples))
    primal_constants = set(map(id, primal_constants))
    rule_constants = [x for x in constants if id(x) not in primal_constants]
    return compute_content_key(jaxpr), tuple(map(hash_array, rule_constants))


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_program(program: Program, data: list[Any], *arguments: PyTree) -> PyTree:
    return program.evaluate(data, *arguments)
