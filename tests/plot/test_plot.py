import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxlogloss as jll
from jaxlogloss import LogLoss, plot


@pytest.fixture
def ax(lenient):
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_predicted_error_runs_beside_the_measured_one(ax):
    assert plot.error(LogLoss(0.3), 0.0, 1.0, steps=60, ax=ax) is ax
    measured, predicted = (line.get_ydata() for line in ax.lines)
    assert measured[0] == pytest.approx(np.log(7 / 3))
    assert predicted[-1] / predicted[-2] == pytest.approx(measured[-1] / measured[-2], 1e-4)
    assert legend(ax) == ["measured", "predicted: order 1, rate 0.79"]


def test_the_cobweb_follows_the_iterates(ax):
    plot.cobweb(LogLoss(0.3), 0.0, 4.0, steps=2, ax=ax)
    corners = [[0, 0], [0, -0.8], [-0.8, -0.8], [-0.8, -0.840102], [-0.840102, -0.840102]]
    np.testing.assert_allclose(ax.lines[2].get_xydata(), corners, atol=1e-6)


def test_the_orbit_diagram_shows_the_period_and_the_exponent(ax):
    plot.orbit_diagram(LogLoss(0.3), 0.0, [4, 10, 13.5], ax=ax)
    points = ax.lines[0].get_ydata().reshape(3, -1).round(6)
    assert [len(set(row)) for row in points] == [1, 2, 4]
    exponents = ax.figure.axes[1].lines[1].get_ydata()
    np.testing.assert_allclose(exponents[:2], [np.log(0.16), -0.233802], 1e-5)


def test_the_regime_map_names_what_it_shows(ax):
    axes = {"$p_": [0.3, 2], "rate": [20, 4, 10, 1e-9]}
    grid = jll.sweep(lambda **point: (LogLoss(point["$p_"]), 0.0, point["rate"]), axes)
    plot.regime_map(grid, ax=ax)
    assert legend(ax) == ["converged", "period 2", "period 3", "plateau", "invalid"]
    colours = ax.collections[0].get_array()
    assert len(np.unique(colours[:, 0], axis=0)) == 4 and np.all(colours[:, 1] == 1)
    assert ax.get_xlabel() == "$p_"


def test_rate_limits(ax):
    plot.rate_limits(LogLoss, [0.1, 0.3], ax=ax)
    np.testing.assert_allclose(
        [line.get_ydata()[1] for line in ax.lines], [4, 8, 1 / 0.21, 2 / 0.21]
    )


def test_the_wrong_kind_of_input_is_refused(ax):
    with pytest.raises(ValueError, match="one or two axes"):
        plot.regime_map(jll.solve(LogLoss(0.3), 0.0, 4.0), ax=ax)
    with pytest.raises(ValueError, match="one number"):
        plot.cobweb(lambda x: x @ x, [1.0, 2.0], 0.1, ax=ax)
