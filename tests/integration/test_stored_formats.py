"""What release 0.1.0 wrote still opens."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlogloss as jll
from jaxlogloss import Status

SAMPLES = Path(__file__).parents[1] / "data/format_1"
CLASSES = {
    "convergence": jll.Convergence,
    "curvature_rate_state": jll.CurvatureRateState,
    "descent": jll.Descent,
    "grid": jll.Solution,
    "learning_rates": jll.LearningRates,
    "log_loss": jll.LogLoss,
    "regime": jll.Regime,
    "regression_loss": jll.LogisticRegressionLoss,
    "solution": jll.Solution,
    "status": Status,
    "track_sharpness_state": jll.TrackSharpnessState,
}

pytestmark = pytest.mark.usefixtures("float32")


def load_sample(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", sorted(path.stem for path in SAMPLES.glob("*.pickle")))
def test_a_pickle_opens_and_is_saved_again_under_public_names(name):
    value = load_sample(name)
    content = pickle.dumps(value)
    assert type(value) is CLASSES[name] and b"jaxlogloss._" not in content
    for old, new in zip(*map(jax.tree.leaves, (value, pickle.loads(content))), strict=True):
        np.testing.assert_array_equal(old, new)


def test_pickled_results_keep_their_values_and_gain_the_new_methods():
    solution, grid, descent = map(load_sample, ["solution", "grid", "descent"])
    assert (solution.status, solution.period, solution.metrics) == (Status.CYCLE, 2, None)
    assert "period 2" in str(solution) and "period 3" in str(grid[0, 2])
    assert grid.to_xarray()["period"].sel(p=0.3).values.tolist() == [0, 2, 3]
    np.testing.assert_allclose(descent.path, [0, -0.8, -0.840102], 1e-6)
    assert descent.history is None and load_sample("learning_rates").safe == 4


def test_pickled_losses_still_evaluate():
    assert jll.solve(load_sample("log_loss"), 0.0, 4.0).params == pytest.approx(-0.8473, abs=4e-4)
    expected = (np.logaddexp(0, 1) + np.logaddexp(0, -1)) / 2 + 0.5
    assert load_sample("regression_loss")(np.ones(2)) == pytest.approx(expected)
