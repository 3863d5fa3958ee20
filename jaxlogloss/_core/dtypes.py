"""Which floating dtype to compute in, and what that dtype can represent."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PyTree = Any

ENABLE_X64_ADVICE = 'enable float64 with jax.config.update("jax_enable_x64", True)'

_NATIVE_PRECISION = "default"
_rounding_errors: ContextVar[tuple[tuple[Array, Array], ...]] = ContextVar("errors", default=())


class FloatLimits(NamedTuple):
    eps: float
    tiny: float
    max: float


@functools.cache
def get_float_limits(dtype: np.dtype) -> FloatLimits:
    info = jnp.finfo(dtype)
    return FloatLimits(float(info.eps), float(info.tiny), float(info.max))


def get_epsilon(tree: PyTree) -> float:
    """The largest machine epsilon among the leaves."""
    return max(get_float_limits(leaf.dtype).eps for leaf in jax.tree.leaves(tree))


def get_working_dtype(*trees: PyTree) -> np.dtype:
    """The dtype to compute in: the widest among the leaves, and at least float32."""
    has_float64 = 8 in [leaf.dtype.itemsize for leaf in jax.tree.leaves(trees)]
    return jax.dtypes.canonicalize_dtype(np.float64 if has_float64 else np.float32)


def is_floating(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def upcast(tree: PyTree) -> PyTree:
    """Cast every leaf to the tree's working dtype."""
    dtype = get_working_dtype(tree)
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def cast_result(value: Array, params: PyTree) -> Array:
    """Give a result the dtype of the parameters that it describes."""
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(params)}
    return value.astype(dtypes.pop() if len(dtypes) == 1 else get_working_dtype(params))


def is_cpu_default() -> bool:
    device = jax.default_device.value or jax.local_devices()[0]
    return getattr(device, "platform", device) == "cpu"


def use_full_precision() -> Any:
    """A context in which accelerators do not round matrix products to TF32 or bfloat16."""
    if jax.default_matmul_precision.value == _NATIVE_PRECISION and is_cpu_default():
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def use_native_precision_on_cpu() -> Any:
    """For eager calls, whose platform is known: turns `use_full_precision` off on the CPU.

    The CPU never rounds operands, and "highest" only stops it vectorising matrix-vector products.
    """
    if is_cpu_default():
        return jax.default_matmul_precision(_NATIVE_PRECISION)
    return contextlib.nullcontext()


@contextlib.contextmanager
def attach_rounding_errors(pairs: Iterable[tuple[Array, Array]]) -> Iterator[None]:
    """Record, for each traced value, what the cast from the host's float64 removed from it."""
    token = _rounding_errors.set(tuple(pairs))
    try:
        yield
    finally:
        _rounding_errors.reset(token)


def get_rounding_error(value: Any) -> Array | None:
    """The exact value minus `value`, if `attach_rounding_errors` has recorded it."""
    return next((error for known, error in _rounding_errors.get() if known is value), None)
