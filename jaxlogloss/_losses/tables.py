"""Labelled input: series, data frames and mappings. It never imports pandas."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._core import validation


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def is_host_readable(value: Any) -> bool:
    """Whether this process can copy all of `value` to NumPy."""
    return not validation.is_traced(value) and getattr(value, "is_fully_addressable", True)


def is_labelled(value: Any) -> bool:
    """Whether `value` is a mapping or a series."""
    return isinstance(value, Mapping) or (is_pandas(value) and value.ndim == 1)


def split_labels(name: str, value: Any) -> tuple[list[Any], Any]:
    """Return the distinct labels of a mapping or a series, and its values."""
    if isinstance(value, Mapping):
        return list(value), list(value.values())
    labels = value.index.tolist()
    if not value.index.is_unique:
        raise ValueError(f"{name} has the label {Counter(labels).most_common(1)[0][0]!r} twice")
    return labels, value.to_numpy()


def align_rows(**arguments: Any) -> list[Any]:
    """Return the arguments, with every series and data frame in the row order of the first one."""
    tables = {name: value for name, value in arguments.items() if is_pandas(value)}
    if not tables:
        return list(arguments.values())
    reference_name, reference = next(iter(tables.items()))
    for name, table in tables.items():
        if table.index.equals(reference.index):
            continue
        if table.index.is_unique and reference.index.isin(table.index).all():
            arguments[name] = table.reindex(reference.index)
        elif not (_has_default_index(table) or _has_default_index(reference)):
            raise ValueError(
                f"the index of {name} does not match the index of {reference_name}: "
                f"pass {name}.to_numpy() to match the rows by position"
            )
    return list(arguments.values())


def require_no_missing_values(name: str, value: Any) -> None:
    if is_pandas(value) and value.ndim == 1 and value.hasnans:
        raise ValueError(f"{name} has a missing value at index {value.index[value.isna()][0]}")


def check_table(name: str, value: Any, allowed: validation.Range, dtype: Any) -> tuple[Any, Any]:
    """`validation.check_range`, with errors that name the column of a data frame."""

    def check_column(name: str, column: Any) -> tuple[Any, Any]:
        require_no_missing_values(name, column)
        return validation.check_range(name, column, allowed, dtype)

    columns = ((f"{name} column {x!r}", value[x]) for x in getattr(value, "columns", ()))
    with locate_error(check_column, columns):
        return check_column(name, value)


@contextlib.contextmanager
def locate_error(check: Any, named_parts: Iterable[tuple[str, Any]]) -> Iterator[None]:
    """If the block rejects its input, raise the error of the first part that `check` rejects."""
    try:
        yield
    except (TypeError, ValueError):
        try:
            for name, part in named_parts:
                check(name, part)
        except (TypeError, ValueError) as error:
            raise error from None
        raise


def factorize(name: str, values: Any) -> tuple[np.ndarray, Sequence[Any]]:
    """Return an integer code for each of the concrete `values`, and the label of each code."""
    require_no_missing_values(name, values)
    if hasattr(values, "factorize"):
        codes, labels = values.factorize(use_na_sentinel=False)
        return codes, labels.tolist()
    indices: dict[Any, int] = {}
    try:
        items = values if isinstance(values, list | tuple) else np.asarray(values).tolist()
        codes = [indices.setdefault(item, len(indices)) for item in items]
    except TypeError:
        raise TypeError(
            f"{name} must hold one label for each row, got {validation.format_value(values)}"
        ) from None
    return np.array(codes, np.int32), list(indices)


def squeeze_column(value: Any) -> Any:
    """Convert an array or a data frame of shape (n, 1) to shape (n,)."""
    if getattr(value, "shape", ())[1:] != (1,):
        return value
    return value.iloc[:, 0] if is_pandas(value) else value.reshape(-1)


def _has_default_index(table: Any) -> bool:
    return table.index.dtype.kind == "i" and np.array_equal(table.index, np.arange(len(table)))
