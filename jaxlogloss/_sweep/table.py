"""The results of a sweep on the host, with one row for each point."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.dtypes import PyTree, is_key


class ResultTable:
    def __init__(self, row_shapes: PyTree, row_count: int) -> None:
        entries, self._structure = jax.tree.flatten_with_path(row_shapes)
        self._dtypes = [shape.dtype for _, shape in entries]
        stored = (
            jax.eval_shape(unwrap_keys, [x for _, x in entries])
            if any(map(is_key, self._dtypes))
            else [x for _, x in entries]
        )
        # The first entry of a path says whether it is in the solution or among the constants.
        self.columns: dict[str, np.ndarray] = {
            jax.tree_util.keystr(path[1:]).lstrip("."): np.zeros((row_count, *x.shape), x.dtype)
            for (path, _), x in zip(entries, stored, strict=True)
        }
        self.is_finished = np.zeros(row_count, bool)

    def write(self, rows: np.ndarray, results: list[np.ndarray], is_selected: np.ndarray) -> None:
        """Copy the selected entries of `results` to the corresponding `rows`."""
        targets: Any = rows[is_selected]
        sources: Any = np.flatnonzero(is_selected)
        if targets.size and targets[-1] - targets[0] == sources[-1] == targets.size - 1:
            targets, sources = slice(targets[0], targets[-1] + 1), slice(targets.size)
        for column, result in zip(self.columns.values(), results, strict=True):
            column[targets] = result[sources]
        self.is_finished[targets] = True

    def assemble(self, columns: list[np.ndarray], shape: tuple[int, ...]) -> PyTree:
        """The pytree of results, from `columns` that cover the whole grid."""
        arrays = (column.reshape(shape + column.shape[1:]) for column in columns)
        return jax.tree.unflatten(
            self._structure,
            [
                jax.random.wrap_key_data(jnp.asarray(array), dtype=dtype)
                if is_key(dtype)
                else array
                for array, dtype in zip(arrays, self._dtypes, strict=True)
            ],
        )


def unwrap_keys(tree: PyTree) -> PyTree:
    """NumPy cannot hold typed PRNG keys, so they are stored as their integers."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x.dtype) else x, tree)
