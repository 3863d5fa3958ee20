import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxlogloss as jll
from jaxlogloss import LogLoss, plot

RATES = np.array([0.001, 0.01, 0.1, 1e80])


@pytest.fixture
def ax(lenient):
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


@pytest.fixture
def grid(lenient):
    return jll.sweep(
        lambda rate, start: (jnp.square, start, rate),
        {"rate": RATES, "start": [1.0, 2.0, 4.0]},
        max_steps=10,
        metrics=lambda x: {"size $": jnp.abs(x)},
        record_every=5,
    )


def get_legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_map_shows_a_metric_and_masks_what_is_not_finite(grid, ax):
    plot.field_map(grid, "loss", ax=ax)
    shown = ax.collections[0].get_array()
    np.testing.assert_allclose(shown[:, :3], np.outer([1, 4, 16], (1 - 2 * RATES[:3]) ** 20))
    assert shown.mask[:, 3].all() and (ax.get_xlabel(), ax.get_ylabel()) == ("rate", "start")
    plot.field_map(grid, "size $", ax=ax)
    assert ax.figure.axes[-1].get_ylabel() == "size $"


def test_a_rate_curve_shows_the_median_and_the_range(grid, ax):
    plot.rate_curve(grid, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata()[:3], 4 * (1 - 2 * RATES[:3]) ** 20)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose([band.min(), band.max()], [0.8**20, 16 * 0.998**20])
    assert get_legend(ax) == ["median over start", "range", "not finite"]


def test_loss_curves_keep_a_blow_up_out_of_the_view(grid, ax):
    plot.loss_curves(grid, ax=ax)
    np.testing.assert_allclose(ax.lines[6].get_xydata(), [[0, 1], [5, 0.8**10], [10, 0.8**20]])
    assert len(ax.lines) == 12 and ax.get_ylim()[1] < 50


def test_the_regime_map_tells_slow_runs_from_chaos_and_blow_up(ax):
    def build_problem(rate, l2):
        return lambda x: LogLoss(0.75)(x) + l2 * x * x / 2, 0.1, rate

    grid = jll.sweep(build_problem, {"rate": [1e-4, 24], "l2": [0, 0.0845]}, max_steps=2000)
    plot.regime_map(grid, ax=ax)
    assert get_legend(ax) == ["slow", "chaotic or noisy", "blowing up"]


def test_a_search_is_drawn_with_its_two_rates(ax):
    search = jll.find_learning_rate(jnp.square, 1.0, steps=5)
    plot.learning_rate_search(search, ax=ax)
    assert [line.get_xdata()[0] for line in ax.lines[-2:]] == [search.best, search.largest_stable]


def test_bad_input(grid, ax):
    for draw, message in [
        (lambda: plot.field_map(grid, "accuracy"), r"one of \[.*'size \$'"),
        (lambda: plot.field_map(grid[0]), "two axes, got 1"),
        (lambda: plot.rate_curve(grid, np.ones(2)), r"shape \(4, 3\)"),
        (lambda: plot.rate_curve(grid, axis="lr"), "axis must be one of"),
        (lambda: plot.loss_curves(jll.descend(jnp.square, 1.0, 0.1, steps=1)), "record_every"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()
