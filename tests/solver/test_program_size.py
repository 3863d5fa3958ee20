"""Compile time follows the number of copies of the loss in a program."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlogloss as jll
from jaxlogloss._solver import iteration


def loss(w):
    # The derivatives of `atan` hold no `atan`, and all of them pass through the square.
    return jnp.sum(jnp.arctan(w)) ** 2


@pytest.mark.parametrize(
    "options",
    [{"learning_rate": 0.1}, {}, {"optimizer": optax.sgd(0.1, 0.9)}],
    ids=["rate", "automatic", "momentum"],
)
def test_solve_holds_three_copies_of_the_loss(lenient, options):
    compiled = jax.jit(lambda w: jll.solve(loss, w, **options)).lower(np.ones(5)).compiler_ir("hlo")
    program = compiled.as_hlo_text()

    def count_copies(computation):
        body = program.split(f"{computation} {{\n", 1)[1].split("\n}", 1)[0]
        callees = re.findall(r"(?:to_apply|body|condition|_computation)=%?([\w.-]+)", body)
        for branches in re.findall(r"branch_computations={(.*?)}", body):
            callees += branches.replace("%", "").split(", ")
        return body.count(" atan2(") + sum(map(count_copies, callees))

    assert count_copies(re.search(r"ENTRY %?([\w.-]+)", program)[1]) == 3


def test_a_run_that_has_plainly_not_converged_costs_no_check(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("a check was compiled")

    monkeypatch.setattr(iteration, "check_minimum", refuse)
    monkeypatch.setattr(iteration, "check_cycle", refuse)
    start = np.arange(7.0)
    grid = jll.sweep(lambda rate: (loss, start, rate), {"rate": [1e-9, 1e-3]}, max_steps=99)
    solution = jll.solve(loss, start, 1e-9, max_steps=99)
    assert {*grid.status, int(solution.status)} == {jll.Status.MAX_STEPS}
    with pytest.raises(AssertionError, match="a check was compiled"):
        jll.solve(loss, start, 0.1)
