import os
import subprocess
import sys

import pytest
from integration import input_kinds


@pytest.mark.parametrize("name", input_kinds.FUNCTIONS)
@pytest.mark.parametrize("kind", [kind for kind in input_kinds.KINDS if kind != "sharded"])
def test_each_function_takes_each_kind_of_input(float32, lenient, kind, name):
    input_kinds.check_function(kind, name)


def test_each_function_takes_sharded_input():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, input_kinds.__file__], env=environment, check=True)
