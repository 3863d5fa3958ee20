"""A loss over a data set, with minibatches and dropout keys inside the compiled loop."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import Partial

from .._core.control_flow import scan
from .._core.dtypes import PyTree, get_working_dtype, is_key
from .._core.objective import validate_loss_value
from .._core.tree_math import hash_integers
from .._core.validation import (
    convert_to_real,
    format_value,
    require_representable,
    validate_callable,
    validate_count,
    validate_traceable_count,
)
from .pytree import ValidatedPytree

_MAX_CHUNK_SIZE = 2048
_BATCHES_PER_CHUNK = 8  # A forward pass on this many takes about the memory of a few steps.
_SHUFFLE_ROUNDS = 24


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class DatasetLoss(ValidatedPytree):
    """The mean of a loss over the rows of a data set.

    Called with parameters, it evaluates all rows, in chunks of bounded memory. `descend`, `solve`
    and `sweep` take their steps on minibatches, and report on the whole data set.

    Args:
        batch_loss: `batch_loss(params, batch)` returns the mean over a batch. If it has a parameter
            named `key`, it gets a new key in each step, and fixed keys on the whole data set.
        data: A pytree of arrays that share their first axis. A batch has the same structure.
        batch_size: If given, each epoch is `rows // batch_size` steps on a new permutation.
        key: The source of the permutations and the dropout keys: a JAX key, or an integer seed.
        chunk_size: The rows that are evaluated at once. It defaults to eight batches, up to 2,048.

    >>> loss = DatasetLoss(lambda w, y: ((y - w) ** 2).mean(), [0.0, 1.0, 2.0, 3.0], batch_size=2)
    >>> print(loss(0.0), loss.get_batch(0).shape)
    3.5 (2,)
    """

    batch_loss: Callable[..., Array]
    data: PyTree
    key: Array
    batch_size: int | None
    chunk_size: int
    takes_key: bool
    _static_count = 3

    def __init__(
        self,
        batch_loss: Callable[..., Array],
        data: PyTree,
        *,
        batch_size: int | None = None,
        key: Any = None,
        chunk_size: int | None = None,
    ) -> None:
        validate_callable("batch_loss", batch_loss)
        data = _validate_data(data)
        row_count = len(jax.tree.leaves(data)[0])
        default_chunk_size = _MAX_CHUNK_SIZE
        if batch_size is not None:
            batch_size = validate_count("batch_size", batch_size, minimum=1)
            if batch_size > row_count:
                raise ValueError(f"batch_size is {batch_size:,}, and data has {row_count:,} rows")
            default_chunk_size = max(
                batch_size, min(_BATCHES_PER_CHUNK * batch_size, _MAX_CHUNK_SIZE)
            )
        chunk_size = default_chunk_size if chunk_size is None else chunk_size
        is_plain = jax.tree_util.all_leaves([batch_loss])
        self._set_fields(
            Partial(batch_loss) if is_plain else batch_loss,
            data,
            _validate_key(key),
            batch_size,
            validate_count("chunk_size", chunk_size, minimum=1),
            "key" in inspect.signature(batch_loss).parameters,
        )

    def __call__(self, params: PyTree) -> Array:
        return self._evaluate_all_rows(params, jax.random.fold_in(self.key, 0))

    @property
    def is_stochastic(self) -> bool:
        """Whether the loss differs from step to step."""
        return self.takes_key or self.batch_size not in (None, self._row_count)

    def get_batch(self, step: Any) -> PyTree:
        """The batch of step number `step`, which counts from 0 and may be traced."""
        step = validate_traceable_count("step", step)
        if self.batch_size in (None, self._row_count):
            return self.data
        return _take_rows(
            self.data, _get_batch_rows(self.key, step, self._row_count, self.batch_size)
        )

    def get_key(self, step: Any) -> Array:
        """The key that `batch_loss` gets in step number `step`."""
        return jax.random.fold_in(jax.random.fold_in(self.key, 1), step)

    def evaluate_step(self, params: PyTree, step: Any) -> Array:
        """The loss that step number `step` descends."""
        if self.batch_size is None:
            return self._evaluate_all_rows(params, self.get_key(step))
        return self._evaluate_batch(params, self.get_batch(step), self.get_key(step))

    @property
    def _row_count(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    def _evaluate_batch(self, params: PyTree, batch: PyTree, key: Array) -> Array:
        extras = {"key": key} if self.takes_key else {}
        return validate_loss_value(self.batch_loss(params, batch, **extras))

    def _evaluate_all_rows(self, params: PyTree, key: Array) -> Array:
        row_count = self._row_count
        if row_count <= self.chunk_size:
            return self._evaluate_batch(params, self.data, key)
        chunk_count, remainder = divmod(row_count, self.chunk_size)

        def evaluate_chunk(index: Any, size: int) -> Array:
            chunk = _slice_rows(self.data, index * self.chunk_size, size)
            return self._evaluate_batch(params, chunk, jax.random.fold_in(key, index))

        # Derivatives recompute each chunk, and so keep the activations of one at a time.
        checkpointed = jax.checkpoint(evaluate_chunk, static_argnums=(1,), prevent_cse=False)
        _, means = scan(
            lambda i: (i + 1, checkpointed(i, self.chunk_size)), jnp.int32(0), chunk_count
        )
        dtype = get_working_dtype(means)
        mean = jnp.sum(means.astype(dtype) * (self.chunk_size / row_count))
        if remainder:
            mean += evaluate_chunk(chunk_count, remainder).astype(dtype) * (remainder / row_count)
        return mean.astype(means.dtype)


@jax.jit(static_argnums=(2, 3))
def _get_batch_rows(key: Array, step: Array, row_count: int, batch_size: int) -> Array:
    """A slice of the epoch's permutation, in time that does not grow with `row_count`.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway. Each round is an involution.
    """
    epoch, batch_index = jnp.divmod(step.astype(jnp.uint32), row_count // batch_size)
    rows = batch_index * batch_size + jnp.arange(batch_size, dtype=jnp.uint32)
    seeds = jax.random.bits(jax.random.fold_in(key, 2), (2,), jnp.uint32)
    rounds = jnp.arange(_SHUFFLE_ROUNDS, dtype=jnp.uint32)
    round_keys = hash_integers(hash_integers(seeds[0] + epoch) ^ hash_integers(seeds[1] + rounds))
    pivots = round_keys % row_count
    for pivot, round_key in zip(pivots, round_keys, strict=True):
        partners = jnp.where(rows <= pivot, pivot - rows, pivot + row_count - rows)
        is_swapped = hash_integers(jnp.maximum(rows, partners) ^ round_key) >= jnp.uint32(2**31)
        rows = jnp.where(is_swapped, partners, rows)
    # Or XLA fuses the shuffle into the gather, and repeats it for every column.
    return jax.lax.optimization_barrier(rows.astype(jnp.int32))


def _take_rows(data: PyTree, rows: Array) -> PyTree:
    def take(array: Array) -> Array:
        sharding = jax.typeof(array).sharding
        options: dict[str, Any] = {}
        if any(sharding.spec):
            spec = PartitionSpec(None, *sharding.spec[1:])
            options["out_sharding"] = NamedSharding(sharding.mesh, spec)
        return jnp.asarray(array).at[rows].get(mode="promise_in_bounds", **options)

    return jax.tree.map(take, data)


def _slice_rows(data: PyTree, start: Any, size: int) -> PyTree:
    if any(any(jax.typeof(array).sharding.spec) for array in jax.tree.leaves(data)):
        return _take_rows(data, start + jnp.arange(size, dtype=jnp.int32))
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), data)


def _validate_data(data: PyTree) -> PyTree:
    def is_list_of_rows(node: Any) -> bool:
        return isinstance(node, list) and bool(node) and isinstance(node[0], int | float | list)

    entries, structure = jax.tree.flatten_with_path(data, is_leaf=is_list_of_rows)
    arrays = {
        (name := "data" + jax.tree_util.keystr(path)): _convert_to_array(name, leaf)
        for path, leaf in entries
    }
    row_counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(row_counts.values())) != 1 or 0 in row_counts.values():
        counts = ", ".join(f"{name} has {count:,}" for name, count in row_counts.items())
        raise ValueError(
            f"the arrays in data must have the same number of rows, above 0: {counts or 'got none'}"
        )
    return jax.tree.unflatten(structure, arrays.values())


def _convert_to_array(name: str, value: Any) -> Array:
    if isinstance(value, jax.Array):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biufV":  # NumPy's kind for bfloat16 is V.
        array = convert_to_real(name, value)
    return jnp.asarray(require_representable(name, array))


def _validate_key(key: Any) -> Array:
    key = 0 if key is None else key
    dtype = getattr(key, "dtype", np.asarray(key).dtype if isinstance(key, int) else None)
    if dtype is not None:
        if is_key(dtype) and key.shape == ():
            return key
        if dtype == np.uint32 and np.shape(key) == (2,):
            return jax.random.wrap_key_data(key)
        if jnp.issubdtype(dtype, jnp.integer) and np.shape(key) == ():
            return jax.random.key(key)
    raise TypeError(f"key must be one JAX key or an integer seed, got {format_value(key)}")
