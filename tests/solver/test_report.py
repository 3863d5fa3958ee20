"""Trends, and the advice that a printed solution gives."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogloss as jll
from jaxlogloss import LogLoss, Status, Trend


def test_a_growing_loss_is_told_to_lower_the_rate():
    solution = jll.solve(lambda x: x * x / 2, 1.0, 2.01)
    assert (solution.status, solution.trend) == (Status.MAX_STEPS, Trend.INCREASING)
    assert "Lower the learning rate" in str(solution) and "max_steps" not in str(solution)
    assert f"from 0.5 to {1.01**20_000 / 2:.6g}" in str(solution)


def test_a_run_with_no_rate_gets_no_advice_on_its_rate():
    text = str(jll.solve(lambda w: w[0] ** 2 + 100 * jnp.cosh(w[1]), [9.0, 1.0], max_steps=3))
    assert text.startswith("MAX_STEPS") and "Raise max_steps" in text and "rate" not in text


def test_float64_is_suggested_only_in_float32(dtype):
    text = str(jll.solve(LogLoss(0.3), 1.0, 1e-20))
    assert text.startswith("STALLED") and ("float64" in text) == (dtype is np.float32)


def test_a_start_that_is_not_finite_is_not_blamed_on_the_rate():
    text = str(jll.solve(jnp.log, -1.0, 1.0))
    assert "finite at the start" in text and "learning rate" not in text


@pytest.mark.parametrize("size", [1, 2])
def test_trends_separate_slow_runs_from_chaos_and_blow_up(size):
    def build_problem(rate, curvature):
        def loss(x):
            return jnp.sum(jll.log_loss(x, 0.75) + curvature * x * x / 2)

        return loss, np.linspace(0.1, 0.2, size), rate

    axes = {"rate": [1e-13, 1e-4, 24.0], "curvature": [0.0, 0.0845]}
    grid = jll.sweep(build_problem, axes, max_steps=2000)
    assert np.all(grid.status == Status.MAX_STEPS)
    assert grid.trend[:, 0].tolist() == [Trend.FLAT, Trend.DECREASING, Trend.OSCILLATING]
    assert grid.trend[2, 1] == Trend.INCREASING and 1e20 < grid.loss[2, 1] < np.inf


def test_chaos_is_rarely_taken_for_a_trend():
    rates = np.linspace(23.9, 24.1, 500)
    grid = jll.sweep(lambda rate: (LogLoss(0.75), 0.0, rate), {"rate": rates}, max_steps=2000)
    trends = grid.trend[grid.status == Status.MAX_STEPS]
    assert trends.size > 400 and np.mean(trends == Trend.OSCILLATING) > 0.99


@pytest.mark.parametrize("start", [1.0, [1.0, 0.0]])
def test_max_loss_ends_a_run_at_the_first_step_above_it(start):
    solution = jll.solve(lambda x: jnp.sum(x * x), start, 1.5, max_loss=1000)
    assert (solution.status, solution.steps, solution.loss) == (Status.DIVERGED, 5, 4**5)
    assert solution.trend == Trend.INCREASING and "exceeded max_loss" in str(solution)
