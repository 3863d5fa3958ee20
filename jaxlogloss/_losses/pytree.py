"""The base class of the built-in losses."""

from typing import Any, ClassVar, Self

import jax


class ValidatedPytree:
    """A frozen dataclass that JAX unflattens without repeating the validation in `__init__`."""

    __match_args__: ClassVar[tuple[str, ...]]  # The names of the dataclass's fields.
    _static_count: ClassVar[int] = 0  # How many of the last fields are static.

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def _set_fields(self, *values: Any) -> Self:
        vars(self).update(zip(self.__match_args__, values, strict=True))
        return self

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        values = [getattr(self, name) for name in self.__match_args__]
        child_count = len(values) - self._static_count
        return values[:child_count], tuple(values[child_count:])

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Any) -> Self:
        return object.__new__(cls)._set_fields(*children, *static)
