import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from problems import evaluate_diagonal_quadratic

import jaxlogloss as jll
from benchmarks.rate_problems import PROBLEMS, make_grid_search

pytestmark = pytest.mark.usefixtures("float32", "lenient")


@pytest.mark.parametrize("name", PROBLEMS)
def test_it_matches_a_grid_of_64_rates_for_a_third_of_the_steps(name):
    problem = PROBLEMS[name]()
    search = jll.find_learning_rate(*problem[:3], steps=problem.steps)
    rates = search.runs.axes["learning_rate"]
    assert search.runs.loss[rates == search.best] <= 1.05 * np.nanmin(make_grid_search(problem)())
    probe_steps = 32 * max(1, problem.steps // 40)
    assert search.runs.steps.sum() + probe_steps <= 64 * problem.steps / 3


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e15])
def test_it_finds_the_known_rates_of_a_quadratic_at_any_scale(scale):
    loss = Partial(evaluate_diagonal_quadratic, np.float32(scale) * np.float32([1, 10]))
    search = jll.find_learning_rate(loss, np.ones(2), steps=25)
    assert search.best * scale == pytest.approx(2 / 11, 0.08)
    assert 0.85 * 2 / 10 < search.largest_stable * scale <= 2 / 10
    assert f"best learning rate is {search.best:.3g}" in str(search)
    assert jll.find_learning_rate(loss, np.ones(2), steps=25).best == search.best


def test_a_metric_chooses_the_rate():
    def measure_closeness(x):
        return -jnp.abs(x - 0.5)

    search = jll.find_learning_rate(
        jnp.square, 1.0, steps=10, metric=measure_closeness, maximize=True
    )
    assert (1 - 2 * search.best) ** 10 == pytest.approx(0.5, 0.05) and search.largest_stable > 0.8


def test_it_says_when_no_rate_lowers_the_loss():
    search = jll.find_learning_rate(jll.LogLoss(0.5), 0.0, steps=10)
    assert np.isnan([search.best, search.largest_stable]).all()
    assert str(search).startswith("No learning rate lowers the loss")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer_factory": optax.adam(0.1)}, r"pass optax\.adam, not"),
        ({"optimizer_factory": lambda rate: rate}, "must return an Optax transformation"),
        ({"metric": lambda x: (x, x)}, "metric must return one number"),
        ({"maximize": True}, "needs a metric"),
        ({"steps": 0}, "steps must be from 1"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jll.find_learning_rate(jnp.square, 1.0, **{"steps": 5} | options)


def test_it_cannot_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jll.find_learning_rate(jnp.square, x, steps=5))(1.0)
