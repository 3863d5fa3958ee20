"""A sweep's results as an archive, a CSV file or a printed table."""

import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import Solution, Status, Trend
from .files import open_atomically

FORMAT_VERSION = 2
_FORMAT_1_FIELDS = ("status", "steps", "params", "loss", "error", "period", "condition")
_FIELDS = (*_FORMAT_1_FIELDS, "initial_loss", "trend")
_PRINTED_FIELDS = ("status", "steps", "period", "params")
_ENUMS = {"status": Status, "trend": Trend}
_CHUNK_SIZE = 2**16


def save_npz(grid: Solution, inputs: dict[str, Any], path: Path) -> None:
    arrays = {name: getattr(grid, name) for name in _FIELDS}
    arrays |= {f"{name}_names": [x.name for x in enum] for name, enum in _ENUMS.items()}
    with open_atomically(path, "wb") as file:
        np.savez(
            file, format_version=FORMAT_VERSION, axes=list(grid.axes or ()), **inputs, **arrays
        )


def save_csv(grid: Solution, inputs: dict[str, Any], path: Path) -> None:
    """One row for each run. A spreadsheet would evaluate -inf as a formula, so it is left empty."""
    with open_atomically(path, "w", newline="") as file:
        csv.writer(file).writerows(_iterate_rows(grid, inputs, _FIELDS))


def format_table(grid: Solution, inputs: dict[str, Any]) -> str:
    def format_cell(cell: Any) -> str:
        return f"{cell:.8g}" if isinstance(cell, float) else str(cell)

    rows = [list(map(format_cell, row)) for row in _iterate_rows(grid, inputs, _PRINTED_FIELDS)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)


def _iterate_rows(grid: Solution, inputs: dict[str, Any], fields: Sequence[str]) -> Iterator[Any]:
    """Yield the header, and then each run's inputs and `fields` as Python values."""
    axes: dict[str, Any] = grid.axes or {}
    columns = {name: value for name, value in inputs.items() if not isinstance(value, str)}
    columns |= zip(axes, np.ix_(*(inputs[name] for name in axes)), strict=True)
    columns |= {name: getattr(grid, name) for name in fields}
    yield list(columns)
    arrays = dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))
    for first in range(0, np.size(grid.status), _CHUNK_SIZE):
        chunks = (_convert_cells(k, x.flat[first : first + _CHUNK_SIZE]) for k, x in arrays.items())
        yield from zip(*chunks, strict=True)


def _convert_cells(name: str, values: np.ndarray) -> list[Any]:
    if name in _ENUMS:
        names = {member.value: member.name for member in _ENUMS[name]}
        return [names[value] for value in values.tolist()]
    return [value if math.isfinite(value) else "" for value in values.tolist()]
