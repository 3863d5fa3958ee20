import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlogloss as jll
from jaxlogloss import Status


def loss(x):
    return jnp.sum(x * x)


def compute_metrics(x):
    return {"total": jnp.sum(x), "is_small": jnp.sum(x) < 0.1}


@settings(max_examples=5)
@given(st.integers(0, 30), st.integers(1, 8), st.integers(1, 8))
def test_descend_records_and_saves_at_any_two_intervals(steps, record_every, save_every):
    options = {"record_every": record_every, "save_every": save_every, "metrics": compute_metrics}
    result = jll.descend(loss, 1.0, 0.25, steps=steps, **options)
    recorded = np.arange(0, steps + 1, record_every)
    np.testing.assert_array_equal(result.history.step, recorded)
    np.testing.assert_array_equal(result.history.loss, 0.25**recorded)
    np.testing.assert_array_equal(result.history.metrics["is_small"], 0.5**recorded < 0.1)
    np.testing.assert_array_equal(result.path, 0.5 ** np.arange(0, steps + 1, save_every))
    assert result.metrics == {"total": 0.5**steps, "is_small": 0.5**steps < 0.1}


@pytest.mark.parametrize("start", [1.0, [1.0, 0.0]])
def test_a_history_is_nan_after_its_run_has_ended(start):
    options = {"max_steps": 200, "record_every": 7, "metrics": compute_metrics}
    grid = jll.sweep(lambda rate: (loss, start, rate), {"rate": [0.25, 0.001]}, **options)
    solution = jll.solve(loss, start, 0.25, **options)
    assert grid.status.tolist() == [Status.CONVERGED, Status.MAX_STEPS]
    recorded = np.arange(0, 201, 7)
    for result, factor in [(solution, 0.5), (grid[0], 0.5), (grid[1], 0.998)]:
        expected = np.where(recorded <= result.steps, factor**recorded, np.nan)
        np.testing.assert_array_equal(result.history.step, recorded)
        np.testing.assert_allclose(result.history.metrics["total"], expected, 1e-12)
        np.testing.assert_allclose(result.history.loss, expected**2, 1e-12)
        assert result.initial_loss == 1 and result.metrics["total"] == np.sum(result.params)


def test_metrics_are_differentiable_through_solve():
    def get_metric(p):
        return jll.solve(jll.LogLoss(p), 0.0, 4.0, metrics=jnp.exp).metrics

    assert jax.grad(get_metric)(0.3) == pytest.approx(1 / 0.7**2, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": lambda x: {"name": "text"}}, r"metrics\(params\)\['name'\] must be an array"),
        ({"metrics": lambda x: None}, "got None"),
        ({"metrics": 3}, "metrics must be a function"),
        ({"record_every": 0}, "record_every must be from 1"),
        ({"record_every": 1, "metrics": lambda x: jnp.ones(10**5)}, "raise record_every"),
    ],
)
def test_bad_options(options, message):
    for run in (
        lambda: jll.descend(loss, 1.0, 0.1, steps=10**9, **options),
        lambda: jll.solve(loss, 1.0, 0.1, max_steps=10**9, **options),
        lambda: jll.sweep(lambda a: (loss, 1.0, a), {"a": [0.1]}, max_steps=10**9, **options),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            run()
