"""The command line, from the start of Python to its exit."""

import subprocess
import sys
from functools import partial

from .timing import Job, Peer


def python(*words):
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)


def command(line):
    imports = Peer("importing JAX and Optax", partial(python, "-c", "import jax, optax"))
    return partial(python, "-m", "jaxlogloss", *line.split()), imports


JOBS = [
    Job(f"`jaxlogloss {line}`", command, (line,))
    for line in ["run --p 0.3 --learning-rate optimal", "sweep"]
]
