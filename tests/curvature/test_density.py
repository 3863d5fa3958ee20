import numpy as np
import pytest
from jax.tree_util import Partial
from problems import draw_rotated_matrix, evaluate_diagonal_quadratic, evaluate_quadratic
from scipy.stats import wasserstein_distance

import jaxlogloss as jll

SPECTRA = {
    "zero": np.zeros(1000),
    "identity": np.ones(1000),
    "two values": np.repeat([1.0, 2.0], [900, 100]),
    "outliers": np.r_[np.linspace(-1, 1, 997), 5, 10, 20],
    "graded": np.geomspace(1e-9, 1, 1000),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_the_moments_of_a_diagonal_hessian_are_exact(dtype, name):
    """A sign vector has the same weight on every coordinate, so only the quadrature is tested."""
    spectrum, tolerance = SPECTRA[name], 1000 * float(np.finfo(dtype).eps)
    loss = Partial(evaluate_diagonal_quadratic, spectrum.astype(dtype))
    density = jll.estimate_hessian_density(loss, np.zeros(1000, dtype))
    nodes, weights = np.asarray(density.eigenvalues, float), np.asarray(density.weights, float)
    assert np.all(np.diff(nodes) >= 0) and np.all(weights >= 0)
    margin = tolerance * abs(spectrum).max()
    assert spectrum.min() - margin <= nodes[0] and nodes[-1] <= spectrum.max() + margin
    for power in range(6):
        assert weights @ nodes**power == pytest.approx(np.mean(spectrum**power), tolerance)


def test_the_distribution_of_a_dense_hessian(rng):
    features = rng.normal(size=(300, 600))
    matrix = features.T @ features / 300
    density = jll.estimate_hessian_density(Partial(evaluate_quadratic, matrix, 0.0), np.zeros(600))
    nodes, weights = np.asarray(density.eigenvalues), np.asarray(density.weights)
    spectrum = np.linalg.eigvalsh(matrix)
    assert wasserstein_distance(nodes, spectrum, weights) < 0.01 * np.ptp(spectrum)
    assert weights[nodes < 0.01].sum() == pytest.approx(0.5, abs=0.03)


def test_a_small_spectrum_is_exact(rng):
    spectrum = np.sort(rng.normal(size=40))
    density = jll.estimate_hessian_density(
        Partial(evaluate_quadratic, draw_rotated_matrix(rng, spectrum), 0.0), np.zeros(40)
    )
    np.testing.assert_allclose(density.eigenvalues, spectrum, atol=1e-13)
    np.testing.assert_allclose(density.weights, 1 / 40)


@pytest.mark.parametrize("option", ["sample_count", "step_count"])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{option} must be from 1"):
        jll.estimate_hessian_density(np.sum, np.ones(3), **{option: 0})
