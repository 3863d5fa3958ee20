"""Splitting a model into the arrays that are trained and the leaves that are constant."""

import dataclasses
import numbers
import sys
from typing import Any

import jax
import numpy as np

from .dtypes import PyTree, is_floating
from .jaxprs import make_hashable
from .validation import FINITE, format_value, validate_range

_TRAINED, _ARRAY = "trained", "array"


@dataclasses.dataclass(frozen=True)
class _StaticLeaf:
    key: Any
    value: Any = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constants:
    """The leaves of a model that are not trained: its non-floating arrays, and other objects."""

    arrays: list[Any]
    kinds: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    def merge(self, trainable: PyTree) -> PyTree:
        """The whole model, with these constants where `trainable` has `None`."""
        if self.structure is None:
            return trainable
        sources = {_TRAINED: iter(jax.tree.leaves(trainable)), _ARRAY: iter(self.arrays)}
        return self.structure.unflatten(
            next(sources[kind]) if isinstance(kind, str) else kind.value for kind in self.kinds
        )


NO_CONSTANTS = Constants([], (), None)


def partition_parameters(name: str, params: PyTree) -> tuple[PyTree, Constants]:
    """Return the finite floating arrays, in a tree with `None` for each constant, and the rest.

    A list of plain numbers is one array. Python and NumPy numbers become floating arrays.
    """
    if isinstance(params, float):
        return validate_range(name, params, FINITE), NO_CONSTANTS
    entries, structure = jax.tree.flatten_with_path(params, is_leaf=_is_list_of_numbers)
    leaves = [leaf for _, leaf in entries]
    has_floating_array = any(hasattr(leaf, "dtype") and is_floating(leaf) for leaf in leaves)
    has_floats = has_floating_array or any(isinstance(leaf, float | list) for leaf in leaves)
    is_hyperparameter = find_module_scalars(params) if has_floating_array else []

    def classify(index: int, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            is_numeric = jax.dtypes.issubdtype(leaf.dtype, np.inexact)
            return _ARRAY if has_floats and not is_numeric else _TRAINED
        if is_hyperparameter and is_hyperparameter[index]:
            return (
                _ARRAY if isinstance(leaf, np.ndarray) else _StaticLeaf(make_hashable(leaf), leaf)
            )
        is_static = has_floating_array and (callable(leaf) or isinstance(leaf, str))
        return _StaticLeaf(make_hashable(leaf), leaf) if is_static else _TRAINED

    kinds = tuple(classify(index, leaf) for index, leaf in enumerate(leaves))
    trainable = jax.tree.unflatten(
        structure,
        [
            validate_range(name + jax.tree_util.keystr(path), leaf, FINITE)
            if kind is _TRAINED
            else None
            for (path, leaf), kind in zip(entries, kinds, strict=True)
        ],
    )
    require_parameters(name, trainable)
    if all(kind is _TRAINED for kind in kinds):
        return trainable, NO_CONSTANTS
    arrays = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind is _ARRAY]
    return trainable, Constants(arrays, kinds, structure)


def require_parameters(name: str, tree: PyTree) -> PyTree:
    if not any(leaf.size for leaf in jax.tree.leaves(tree)):
        raise ValueError(f"{name} must hold at least one number, got {format_value(tree)}")
    return tree


def find_module_scalars(tree: PyTree) -> list[bool]:
    """For each leaf, whether it lies in an Equinox module and is not a floating array."""
    module_type = getattr(sys.modules.get("equinox"), "Module", ())

    def is_node(node: Any) -> bool:
        return isinstance(node, module_type) or _is_list_of_numbers(node)

    return [
        isinstance(node, module_type)
        and not isinstance(leaf, jax.Array)
        and not (hasattr(leaf, "dtype") and is_floating(leaf))
        for node in jax.tree.leaves(tree, is_leaf=is_node)
        for leaf in jax.tree.leaves(node, is_leaf=_is_list_of_numbers)
    ]


def _is_list_of_numbers(node: Any) -> bool:
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, numbers.Real) for item in node):
        return True
    return all(map(_is_list_of_numbers, node)) and len(set(map(np.shape, node))) == 1
