"""Output files: validated before any work, and replaced atomically."""

import contextlib
import os
from argparse import ArgumentTypeError
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .. import _interrupts

_IMAGE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")


def parse_output_path(text: str, suffixes: Collection[str] = ()) -> Path:
    """A path that can be written, checked without opening the file."""
    path = Path(text).expanduser()
    if suffixes and path.suffix.lower() not in suffixes:
        raise ArgumentTypeError(f"{path} must end in one of {', '.join(suffixes)}")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"the directory {path.parent} does not exist")
    is_read_only = path.exists() and not os.access(path, os.W_OK)
    if path.is_dir() or is_read_only or not os.access(path.resolve().parent, os.W_OK):
        raise ArgumentTypeError(f"cannot write the file {path}")
    return path


def parse_image_path(text: str) -> Path:
    path = parse_output_path(text, _IMAGE_SUFFIXES)
    from .. import plot  # noqa: F401 (reports a missing extra before the computation)

    return path


@contextlib.contextmanager
def open_atomically(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    """Write to a temporary file first, so that a full disk or Ctrl-C leaves `path` intact."""
    path = path.resolve()  # Writes through a symbolic link.
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.partial")
    _interrupts.temporary_files.add(temporary_path)
    try:
        with temporary_path.open(mode, **options) as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
        _interrupts.temporary_files.discard(temporary_path)


def save_figure(figure: Any, path: Path) -> None:
    with open_atomically(path, "wb") as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
