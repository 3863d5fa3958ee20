"""A sweep's finished points in one `.npz` file, from which an interrupted sweep resumes."""

import hashlib
import os
import re
import time
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._core.jaxprs import hash_array
from .grid import Grid
from .table import ResultTable

FORMAT_VERSION = 1
_MIN_INTERVAL = 1.0  # Seconds between writes.
_MAX_OVERHEAD = 0.05  # The share of the time that writes may take.


class Checkpoint:
    def __init__(self, path: Any, grid: Grid, table: ResultTable) -> None:
        """Load the finished points of an existing file into `table`, or create the file."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, got {path!r}")
        self._path, self._table = Path(path).expanduser().resolve(), table
        if jax.process_count() > 1:
            suffix = f".{jax.process_index()}-of-{jax.process_count()}{self._path.suffix}"
            self._path = self._path.with_suffix(suffix)
        if not self._path.parent.is_dir():
            raise ValueError(f"the directory of checkpoint {path} does not exist")
        self._fingerprint = _compute_fingerprint(grid, table)
        self._next_write_time = time.monotonic() + _MIN_INTERVAL
        self._saved_count = -1
        if self._path.exists():
            self._load()
        else:
            self.save()  # So that a path that cannot be written fails before any work.

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_write_time

    def save(self) -> None:
        start_time = time.monotonic()
        # Workers mark a row after they fill it, so every row in this copy is complete.
        is_finished = self._table.is_finished.copy()
        if np.count_nonzero(is_finished) != self._saved_count:
            self._write(is_finished)
            self._saved_count = int(np.count_nonzero(is_finished))
        duration = time.monotonic() - start_time
        self._next_write_time = time.monotonic() + max(_MIN_INTERVAL, duration / _MAX_OVERHEAD)

    def _write(self, is_finished: np.ndarray) -> None:
        header: dict[str, Any] = {
            "checkpoint_format_version": FORMAT_VERSION,
            "fingerprint": self._fingerprint,
            "is_finished": is_finished,
        }
        temporary = self._path.with_name(f"{self._path.name}.partial")
        try:
            with temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, **header, **self._table.columns)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)

    def _load(self) -> None:
        def refuse(reason: str) -> ValueError:
            return ValueError(
                f"checkpoint {self._path} {reason}: remove it, or choose another path"
            )

        try:
            with self._path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                version = int(archive["checkpoint_format_version"])
                is_same = version == FORMAT_VERSION and archive["fingerprint"] == self._fingerprint
                if is_same:
                    self._table.is_finished[:] = archive["is_finished"]
                    for name, column in self._table.columns.items():
                        column[...] = archive[name].view(column.dtype)
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise refuse("is not a readable checkpoint of a sweep") from error
        if version != FORMAT_VERSION:
            raise refuse(f"has format {version}, and this release reads format {FORMAT_VERSION}")
        if not is_same:
            raise refuse("belongs to another grid, problem, set of options or version of JAX")
        self._saved_count = int(np.count_nonzero(self._table.is_finished))


def _compute_fingerprint(grid: Grid, table: ResultTable) -> str:
    """A digest of the traced problem, its data, the axes and the options."""
    leaves, structure = jax.tree.flatten(grid)
    description = repr((structure, list(map(hash_array, leaves)), list(table.columns)))
    # Addresses differ among processes, and the loop schedule among devices.
    description = re.sub(r"0x[0-9a-f]+|LoopSchedule\(.*?\)", "", description)
    return hashlib.sha256(description.encode()).hexdigest()
