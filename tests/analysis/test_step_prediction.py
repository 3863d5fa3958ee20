import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxlogloss as jll
from jaxlogloss import LogLoss, Status


def test_predicted_steps_match_true_counts(rng):
    count = 4000
    optimum, start = (
        rng.uniform(-7, 7, count),
        rng.normal(size=count) * 10 ** rng.uniform(0, 3, count),
    )
    near_limit = 2 - 10 ** rng.uniform(-4, 0, count)
    scaled_rate = np.where(rng.random(count) < 0.3, near_limit, 10 ** rng.uniform(-3, 0.3, count))
    rate, tol = scaled_rate / (expit(optimum) * expit(-optimum)), 10 ** rng.uniform(-11, -2, count)

    @jax.jit
    @jax.vmap
    def solve_and_predict(optimum, start, rate, tol):
        arguments = LogLoss.from_logit(optimum), start, rate
        return jll.solve(*arguments, tol=tol, max_steps=50_000), jll.predict_steps(
            *arguments, tol=tol
        )

    solution, predicted = jax.tree.map(np.asarray, solve_and_predict(optimum, start, rate, tol))
    converged = solution.status == Status.CONVERGED
    is_close = abs(predicted - solution.steps) <= np.maximum(3, 0.05 * solution.steps)
    assert converged.sum() > 2000 and is_close[converged].mean() > 0.99


def test_predicted_steps_at_the_extremes():
    steps = jll.predict_steps(LogLoss.from_logit(-100), 0, np.exp(100), tol=1e-10)
    assert steps == pytest.approx(np.exp(100) / 2)
    assert jll.predict_steps(LogLoss(0.3), 0, 9.6, tol=1e-8) == np.inf
    assert jll.predict_steps(LogLoss(0.5), 0, 9.6, tol=1e-8) == 0
    assert jll.predict_steps(LogLoss(0.5), 1, 8, tol=1e-4) == pytest.approx(3e8, 1e-3)
