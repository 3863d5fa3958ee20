"""Validation and conversion of a regression's data."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core import validation
from .._core.dtypes import get_working_dtype
from . import tables

_CLASS_INDEX = validation.Range(
    "class indices from 0, class names, or rows of probabilities",
    lambda x: (x >= 0) & (x < 2**24) & (x % 1 == 0),
)
_ROW_SUM = validation.Range("1", lambda x: abs(x - 1) <= 0.02)  # Admits rounded probabilities.


class RegressionData:
    """Converts `features`, and then each other argument to their dtype and number of rows."""

    def __init__(self, features: Any) -> None:
        self._validity: list[Array] = []
        self._column_names = getattr(features, "columns", None)
        if hasattr(features, "tocoo"):  # SciPy.
            features = features.tocoo()
        elif hasattr(features, "to_bcoo"):  # BCSR.
            features = features.to_bcoo()
        is_sparse = hasattr(features, "tocoo") or hasattr(features, "nse")
        entries, is_valid = tables.check_table(
            "features", features.data if is_sparse else features, validation.FINITE, None
        )
        shape = features.shape if is_sparse else entries.shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"features must have shape (rows, columns), not empty, got {shape}")
        self.row_count, self.column_count = shape
        self.dtype = get_working_dtype(entries)
        entries = self._record(entries, is_valid).astype(self.dtype)
        self.features = _build_sparse_matrix(features, entries) if is_sparse else entries

    def convert_rows(self, name: str, value: Any, allowed: validation.Range) -> Array:
        """One value for each row."""
        array = tables.squeeze_column(self._convert(name, tables.squeeze_column(value), allowed))
        return validation.validate_shape(name, array, (self.row_count,))

    def convert_offsets(self, offsets: Any) -> Array | None:
        if offsets is None:
            return None
        if np.isscalar(offsets) or getattr(offsets, "shape", None) == ():
            return self._convert("offsets", offsets, validation.FINITE)
        return self.convert_rows("offsets", offsets, validation.FINITE)

    def convert_weights(self, weights: Any) -> Array | None:
        """The weights divided by their maximum, so that their sum cannot overflow."""
        if weights is None:
            return None
        array = self.convert_rows("weights", weights, validation.NON_NEGATIVE)
        # From the original, so that concrete zeros raise under a trace too.
        maximum = validation.convert_to_real("weights", weights).max()
        return array / self._convert("the largest of the weights", maximum, validation.POSITIVE)

    def convert_class_labels(self, labels: Any) -> tuple[Array, Sequence[Any]]:
        """Return class indices or rows of probabilities, and the classes as far as known."""
        if isinstance(labels, list | tuple):
            is_traced = validation.is_traced(labels)
            labels = jnp.asarray(labels) if is_traced else np.asarray(labels, object)
        labels = tables.squeeze_column(labels)
        if np.ndim(labels) == 2:
            return self._convert_probabilities(labels)
        classes: Sequence[Any] = ()
        if _has_class_names(labels):
            codes, names = tables.factorize("labels", labels)
            if not all(isinstance(name, str) for name in names):
                description = validation.format_value(names)
                raise TypeError(f"labels must be all strings or all numbers, got {description}")
            classes = tuple(sorted(names))
            labels = np.argsort(np.argsort(names))[codes]
        indices = self.convert_rows("labels", labels, _CLASS_INDEX).astype(jnp.int32)
        if not classes and tables.is_host_readable(labels):
            classes = range(int(np.asarray(labels, float).max()) + 1)
        return indices, classes

    def convert_l2(self, l2: Any) -> Array:
        """Call it last: it is NaN if any traced input is invalid, which avoids a copy of that."""
        if tables.is_labelled(l2) and self._column_names is not None:
            by_name = dict(zip(*tables.split_labels("l2", l2), strict=True))
            if missing := [name for name in self._column_names if name not in by_name]:
                raise ValueError(f"l2 has no value for the column {missing[0]!r} of features")
            l2 = [by_name[name] for name in self._column_names]
        l2 = self._convert("l2", l2, validation.NON_NEGATIVE)
        if l2.shape not in [(), (self.column_count,)]:
            raise ValueError(
                f"l2 must be one number or one for each of the {self.column_count} columns, "
                f"got shape {l2.shape}"
            )
        for is_valid in self._validity:
            l2 = validation.nan_unless(is_valid, l2)
        return l2

    def _convert_probabilities(self, labels: Any) -> tuple[Array, Sequence[Any]]:
        array = self._convert("labels", labels, validation.LABEL)
        validation.validate_shape("labels", array, (self.row_count, array.shape[1]))
        sums = validation.convert_to_real("labels", labels).astype(self.dtype).sum(axis=1)
        sums = self._convert("the sum of each row of labels", sums, _ROW_SUM)
        return array / sums[:, None], tuple(getattr(labels, "columns", ())) or range(array.shape[1])

    def _convert(self, name: str, value: Any, allowed: validation.Range) -> Array:
        return self._record(*tables.check_table(name, value, allowed, self.dtype))

    def _record(self, array: Any, is_valid: Any) -> Array:
        if is_valid is not True:
            self._validity.append(jnp.all(is_valid))
        return jnp.asarray(array)


def _has_class_names(labels: Any) -> bool:
    if isinstance(labels, jax.Array) or np.ndim(labels) != 1:
        return False
    array = np.asarray(labels)
    return array.dtype.kind in "OUT" and any(isinstance(label, str) for label in array)


def _build_sparse_matrix(matrix: Any, entries: Array) -> Any:
    """A `BCOO` matrix with the sparsity pattern of a SciPy COO or a `BCOO` matrix."""
    from jax.experimental.sparse import BCOO  # At module level it would slow every start-up.

    if isinstance(matrix, BCOO):
        return matrix.astype(entries.dtype)
    return BCOO((entries, jnp.asarray(np.c_[matrix.row, matrix.col])), shape=matrix.shape)
