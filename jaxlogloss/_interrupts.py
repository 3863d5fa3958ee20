"""Ctrl-C for the command line. It imports only the standard library, so it can precede JAX.

Python runs a signal handler in the main thread, and not before a compiled loop returns. So a
second thread waits for the signal and ends the process.
"""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

temporary_files: set[Path] = set()
"""The files to delete on an interrupt, which skips every `finally` block."""


def install_handler() -> None:
    """Exit with status 130 on SIGINT, unless the signal is ignored or already has a handler."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_exit_on_interrupt, args=(reader,), daemon=True).start()


def _exit_on_interrupt(reader: int) -> None:
    while os.read(reader, 1)[0] != signal.SIGINT:
        pass
    with contextlib.suppress(OSError):
        for path in list(temporary_files):
            path.unlink(missing_ok=True)
        os.write(2, b"\njaxlogloss: interrupted\n")  # The newline ends a progress bar.
    os._exit(128 + signal.SIGINT)


def _is_starting_command_line() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is importing the package of the module that it will run.
        return sys.orig_argv[-len(sys.argv)] in ("jaxlogloss", "-mjaxlogloss")
    return Path(program).name in ("jaxlogloss", "jaxlogloss.exe")


# Both entry points import the package, and with it JAX, before any of their own code runs.
if _is_starting_command_line() and threading.current_thread() is threading.main_thread():
    install_handler()
