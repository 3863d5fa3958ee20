"""Parse the command, run it, and report bad input in one line."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

import jax

from .. import _interrupts
from . import run, sweep

_NEGATIVE_NUMBER = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)
_BROKEN_PIPE_STATUS = 141  # What a shell reports for SIGPIPE.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status. Without `argv`, this owns the process and handles its SIGINT."""
    if argv is None:
        _interrupts.install_handler()
        argv = sys.argv[1:]
    # argparse reads -1e3 as an option, unless it starts with another character.
    argv = [f" {word}" if _NEGATIVE_NUMBER.match(word) else word for word in argv]
    try:
        try:
            arguments = _build_parser().parse_args(argv)
            with jax.enable_x64(True):
                arguments.execute(arguments)
        finally:
            print(end="", flush=True)  # Raises here for a closed pipe, and not at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print("jaxlogloss: error:", *str(error).split(), file=sys.stderr)
        return 2
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jaxlogloss", description="Gradient descent on the log-loss of one variable."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_get_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"run": run, "sweep": sweep}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def _get_version() -> str:
    try:
        return metadata.version("jaxlogloss")
    except metadata.PackageNotFoundError:
        return "(version unknown: the package is not installed)"
