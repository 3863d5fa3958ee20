import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxlogloss import HessianDensity, plot


@pytest.mark.parametrize("bandwidth", [None, 0.3, 1e-5])
def test_the_curve_is_a_probability_density_that_shows_an_outlier(bandwidth):
    ax = Figure().subplots()
    density = HessianDensity(np.array([0.0, 1.0, 10.0]), np.array([0.75, 0.25 - 1e-6, 1e-6]))
    assert plot.hessian_density(density, bandwidth=bandwidth, ax=ax) is ax
    x, y = ax.lines[0].get_data()
    is_visible = y > ax.get_ylim()[0]
    assert np.trapezoid(y * is_visible, x) == pytest.approx(1, 1e-3)
    assert np.trapezoid(x * y * is_visible, x) == pytest.approx(0.25, 1e-3)
    assert ax.get_yscale() == "log" and is_visible[x > 9].any()


@pytest.mark.parametrize("value", [0.0, -3.0])
def test_a_spectrum_of_one_value(value):
    density = HessianDensity(np.full(2, value), np.full(2, 0.5))
    x, y = plot.hessian_density(density, ax=Figure().subplots()).lines[0].get_data()
    assert x[y.argmax()] == pytest.approx(value, abs=1e-3)


def test_bad_input():
    ones = np.ones(1)
    with pytest.raises(TypeError, match="result of estimate_hessian_density"):
        plot.hessian_density(ones)
    with pytest.raises(ValueError, match="one Hessian"):
        plot.hessian_density(HessianDensity(ones[None], ones[None]))
    with pytest.raises(ValueError, match="must be finite"):
        plot.hessian_density(HessianDensity(ones * np.nan, ones))
    with pytest.raises(ValueError, match="bandwidth must be positive"):
        plot.hessian_density(HessianDensity(ones, ones), bandwidth=0)
