import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from jaxlogloss._cli.main import main


def test_run_in_a_new_process():
    arguments = ["run", "--p", "0.3", "--learning-rate", "optimal"]
    output = subprocess.check_output([sys.executable, "-m", "jaxlogloss", *arguments], text=True)
    assert output.startswith("CONVERGED") and "x = -0.84729786" in output
    assert "safe 4, safe limit 8, optimal 4.7619, limit 9.52381" in output
    assert "order 2: predicted rate 0.2, measured 0.2" in output


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required"),
        ("run", "--p --logit"),
        ("run --p 1.2", "strictly between 0 and 1, got 1.2"),
        ("run --p nan", "got nan"),
        ("run --p 0.3 --logit 1", "not allowed"),
        ("run --logit 800", "beyond the range of float64"),
        ("run --p 0.3 --learning-rate -1", "learning_rate must be positive"),
        ("run --p 0.3 --learning-rate fast", "one of safe, safe_limit, optimal, limit, auto"),
        ("run --p 0.3 --start -inf", "must be finite"),
        ("run --p 0.3 --tol -1", "tol must be non-negative"),
        ("run --p 0.3 --max-steps 1.5", "whole number"),
        ("run --p 0.3 --max-steps 1e99", "max_steps must be from 0"),
        ("run --p 0.3 --plot nowhere/a.png", "does not exist"),
        ("run --p 0,3", "comma in '0,3' is ambiguous"),
        ("run --p 0.3 --lr 1,4,10", "only sweep takes lists"),
        ("run --p 0.3 --lr auto --plot a.png", "cannot be used with auto"),
        ("sweep --p 0,3", "comma in '0,3' is ambiguous"),
        ("sweep --lr 1,000", "comma in '1,000' is ambiguous"),
        ("sweep --lr safe,optimal", "a RANGE or one of safe"),
        ("sweep --out a.npz --checkpoint a.npz", "a file of its own"),
        ("sweep --p 0:1", "LOW:HIGH:COUNT"),
        ("sweep --p 0:1:0", "1 to"),
        ("sweep --start -1:1:5:log", "cannot include 0"),
        ("sweep --p 2", "got 2.0"),
        ("sweep --out a.txt", ".npz"),
        ("sweep --start 0:1:3 --plot a.png", "one or two ranges"),
        ("sweep --p 0:1:1e6 --learning-rate 1:2:1e6", "1,000,000 x 1,000,000"),
    ],
)
def test_bad_input_gets_one_line(run_command, command, cause):
    error = run_command(command, exit_status=2)
    assert cause in error and error.count("\n") == 1


def test_a_missing_extra_is_reported_before_the_computation(tmp_path):
    script = """import runpy, sys
sys.modules["matplotlib"] = None
runpy.run_module("jaxlogloss", run_name="__main__")"""
    command = [sys.executable, "-c", script, "sweep", "--plot", tmp_path / "a.png"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "") and 'pip install ".[plot]"' in run.stderr


def test_the_version_is_that_of_the_installed_package(tmp_path, monkeypatch, capsys):
    (directory := tmp_path / "jaxlogloss-7.1.dist-info").mkdir()
    (directory / "METADATA").write_text("Name: jaxlogloss\nVersion: 7.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == "jaxlogloss 7.1\n"


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--lr" in capsys.readouterr().out


def test_a_closed_pipe_prints_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "jaxlogloss", "run", "--p", "0.3", "--lr", "auto"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


# A shell starts background jobs with SIGINT ignored, and children inherit that.
LAUNCHER = """import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"""
ENDLESS_RUN = ["run", "--p", "0.75", "--lr", "1e-9", "--max-steps", "2e9"]


@contextlib.contextmanager
def interrupt_python(*arguments):
    """Yield the stderr of a new Python process, then send SIGINT and check how it exits."""
    command = [sys.executable, "-c", LAUNCHER, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, bufsize=0) as process:
        try:
            yield process.stderr
            process.send_signal(signal.SIGINT)
            stderr = process.communicate(timeout=10)[1]
        finally:
            process.kill()
    assert b"jaxlogloss: interrupted\n" in stderr and b"Traceback" not in stderr
    assert process.returncode == 130


def test_ctrl_c_stops_a_sweep_that_would_take_days():
    command = "sweep --p 0.7:0.8:1000 --learning-rate 23:25:1000 --max-steps 2e9 --progress"
    with interrupt_python("-m", "jaxlogloss", *command.split()) as stderr:
        assert stderr.read(1) == b"\r"


@pytest.mark.parametrize("entry_point", ["module", "script"])
def test_ctrl_c_while_jax_is_imported(tmp_path, entry_point):
    script = tmp_path / "jaxlogloss"
    script.write_text("from jaxlogloss._cli.main import main\nraise SystemExit(main())")
    program = ["-m", "jaxlogloss"] if entry_point == "module" else [script]
    with interrupt_python("-X", "importtime", *program, *ENDLESS_RUN) as stderr:
        assert any(b" jax._src" in line for line in stderr)


def test_ctrl_c_during_a_compiled_loop():
    script = """import sys
from jaxlogloss import solve
from jaxlogloss._cli import main, run

def compile_and_solve(*arguments, **options):
    solve(*arguments, **options | {"max_steps": 1})
    print("compiled", file=sys.stderr)
    return solve(*arguments, **options)

run.solve = compile_and_solve
main.main()"""
    with interrupt_python("-c", script, *ENDLESS_RUN) as stderr:
        assert stderr.readline() == b"compiled\n"
        time.sleep(0.3)


def test_ctrl_c_during_a_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "grid.csv").write_text("old")
    script = """import pathlib, sys, time
from jaxlogloss import _interrupts
from jaxlogloss._cli.files import open_atomically

_interrupts.install_handler()
with open_atomically(pathlib.Path(sys.argv[1]), "w") as file:
    print("writing", file=sys.stderr)
    time.sleep(600)"""
    with interrupt_python("-c", script, path) as stderr:
        assert stderr.readline() == b"writing\n"
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_another_module_that_imports_the_package_keeps_its_signal_handler(tmp_path):
    (package := tmp_path / "application").mkdir()
    (package / "__main__.py").touch()
    (package / "__init__.py").write_text("""import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import jaxlogloss
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler""")
    subprocess.run([sys.executable, "-m", "application", "jaxlogloss"], cwd=tmp_path, check=True)
