"""Whether a pytree of functions and data is all that its result depends on."""

import functools
import types
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

_LIBRARIES = {"jax", "jaxlib", "jaxlogloss", "optax", "equinox", "flax", "numpy", "scipy", "math"}


def is_library_code(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    module = value.__name__ if is_module else getattr(value, "__module__", None)
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def find_dependencies(pytree_function: Any) -> tuple[Any, ...] | None:
    """The functions and strings that a callable pytree reads from closures and globals.

    The result is `None` if it reads anything else there: a number, an array or an object, which
    may have changed by the next call.
    """
    found: list[Any] = []

    def visit_node(node: Any) -> bool:
        if isinstance(node, Partial):
            if not visit_function(node.func):
                return False
            node = (node.args, node.keywords)
        elif not is_library_code(type(node)):
            members = vars(type(node)).items()
            methods = [x for name, x in members if name == "__call__" or name[:2] != "__"]
            if not all(visit_function(x) for x in methods if isinstance(x, types.FunctionType)):
                return False
        leaves = jax.tree.leaves(node, is_leaf=lambda x: isinstance(x, Partial))
        return all(map(visit_leaf, leaves))

    def visit_leaf(leaf: Any) -> bool:
        if isinstance(leaf, Partial):
            return visit_node(leaf)
        return hasattr(leaf, "dtype") or isinstance(leaf, int | float) or visit_reference(leaf)

    def visit_reference(value: Any) -> bool:
        if isinstance(value, str):
            found.append(value)
            return True
        if isinstance(value, jax.core.Tracer):
            return True  # Outside a transformation, it is left over from a trace that has ended.
        if isinstance(value, types.ModuleType | type):
            return is_library_code(value)
        return visit_function(value)

    def visit_function(function: Any) -> bool:
        # A library's nested function, such as a schedule or a gradient, has a closure of its own.
        if is_library_code(function) and "<" not in getattr(function, "__qualname__", "<"):
            return not isinstance(function, types.MethodType)
        if not isinstance(function, types.FunctionType):
            return False
        if function in found:
            return True
        found.append(function)
        return all(map(visit_reference, jax.tree.leaves(_get_references(function))))

    try:
        return tuple(found) if visit_node(pytree_function) else None
    except (ValueError, TypeError):  # An unassigned cell, or a mapping with unsortable keys.
        return None


def is_immutable(value: Any) -> bool:
    """Whether `value` is built from library functions and constants alone, as `optax.adam` is."""
    seen: set[Any] = set()

    def visit(leaf: Any) -> bool:
        if isinstance(leaf, functools.partial):
            return all(map(visit, jax.tree.leaves((leaf.func, leaf.args, leaf.keywords))))
        if not isinstance(leaf, types.FunctionType):
            return isinstance(leaf, int | float | str | type | np.generic | np.dtype | jax.Array)
        if leaf in seen:
            return True
        seen.add(leaf)
        cells = [cell.cell_contents for cell in leaf.__closure__ or ()]
        # `functools.wraps` copies `__module__`, and leaves the globals.
        is_library = leaf.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
        return is_library and all(map(visit, jax.tree.leaves(cells)))

    try:
        return all(map(visit, jax.tree.leaves(value)))
    except (ValueError, TypeError):  # An unassigned cell, or a mapping with unsortable keys.
        return False


def _get_references(function: types.FunctionType) -> list[Any]:
    names = _get_names(function.__code__)
    return [
        [cell.cell_contents for cell in function.__closure__ or ()],
        [function.__globals__[name] for name in names if name in function.__globals__],
        function.__defaults__,
    ]


def _get_names(code: types.CodeType) -> list[str]:
    nested = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in _get_names(inner))]
