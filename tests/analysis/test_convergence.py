import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial
from problems import (
    draw_regression,
    draw_rotated_matrix,
    evaluate_diagonal_quadratic,
    evaluate_quadratic,
)
from scipy.special import expit

import jaxlogloss as jll
from jaxlogloss import LogLoss, Regime


def sextic(x):
    return x**2 + x**6


@given(st.floats(-60, 60))
def test_the_articles_rates(optimum):
    loss, p, h = LogLoss.from_logit(optimum), expit(optimum), expit(optimum) * expit(-optimum)
    rates = jll.learning_rates(loss)
    assert (rates.safe, rates.safe_limit) == (4, 8)
    np.testing.assert_allclose((rates.optimal, rates.limit), (1 / h, 2 / h), 1e-14)
    best = jll.convergence(loss, rates.optimal)
    assert best.regime == Regime.SUPERLINEAR
    if abs(optimum) > 1e-6:
        assert (best.order, best.rate) == (2, pytest.approx(abs(0.5 - p)))
    assert jll.convergence(loss, rates.limit).regime == Regime.SUBLINEAR
    assert jll.convergence(loss, 1.001 * rates.limit).regime == Regime.UNSTABLE


@pytest.mark.parametrize(
    ("loss", "rate", "optimum", "order", "factor", "offset"),
    [
        (lambda: LogLoss(0.3), 4, None, 1, 0.16, 1e-6),
        (lambda: LogLoss(0.3), 9, None, 1, 0.89, 1e-6),
        (lambda: LogLoss(0.3), 1 / 0.21, None, 2, 0.2, 1e-4),
        (lambda: LogLoss(0.5), 4, None, 3, 1 / 12, 1e-2),
        (lambda: jnp.cosh, 1, 0, 3, 1 / 6, 1e-2),
        (lambda: sextic, 0.5, 0, 5, 3, 1e-2),
    ],
)
def test_predicted_rates_match_measured_iterates(loss, rate, optimum, order, factor, offset):
    loss = loss()
    theory = jll.convergence(loss, rate, optimum)
    assert theory.regime == (Regime.LINEAR if order == 1 else Regime.SUPERLINEAR)
    assert (theory.order, theory.rate) == (order, pytest.approx(factor, 1e-12))
    optimum = getattr(loss, "optimum", optimum)
    error = abs(jll.descend(loss, optimum + offset, rate, steps=1).params - optimum)
    assert error / offset**order == pytest.approx(factor, 1e-3)


def test_orders_under_vmap(dtype):
    ps, rates = jnp.array([0.3, 0.3, 0.5, 0.3, 2]), jnp.array([4, 1 / 0.21, 4, 2 / 0.21, 4])
    theory = jax.jit(jax.vmap(lambda p, rate: jll.convergence(LogLoss(p), rate)))(ps, rates)
    np.testing.assert_array_equal(theory.order, [1, 2, 3, 1, np.nan])
    assert theory.regime.tolist() == [1, 0, 0, Regime.SUBLINEAR, Regime.INVALID]


def test_the_sublinear_law_at_the_limit():
    loss = LogLoss(0.3)
    error = jll.descend(loss, 0, 2 / 0.21, steps=10**6).params - loss.optimum
    assert 10**6 * error**2 == pytest.approx(3 / (4 * (1 - 3 * 0.21)), 2e-3)


def test_the_edge_cases_of_other_losses():
    assert jll.convergence(jnp.cosh, 2, 0).regime == Regime.UNSTABLE
    assert jll.convergence(jnp.square, 1, 0).regime == Regime.UNSTABLE
    assert jll.convergence(jnp.square, 0.5, 0).order == np.inf
    assert jll.convergence(lambda x: x**4, 0.1, 0).regime == Regime.SUBLINEAR
    assert jll.convergence(jnp.cosh, 1, 1e-5).order == 3
    assert np.isnan(jll.learning_rates(jnp.cosh, 0).safe)


def test_rates_are_differentiable():
    slope = jax.grad(lambda p: jll.learning_rates(LogLoss(p)).optimal)(0.3)
    assert slope == pytest.approx(-0.4 / 0.21**2)
    assert jax.grad(lambda rate: jll.convergence(LogLoss(0.3), rate).rate)(4.0) == pytest.approx(
        -0.21
    )


def test_many_parameters_on_measured_iterates(rng):
    loss = jll.LogisticRegressionLoss(*draw_regression(rng))
    optimum = jll.solve(loss, np.zeros(4), tol=1e-14).params
    spectrum = np.linalg.eigvalsh(jax.hessian(loss)(optimum))
    rates = jll.learning_rates(loss, optimum)
    np.testing.assert_allclose(
        (rates.optimal, rates.limit), (2 / spectrum[[0, -1]].sum(), 2 / spectrum[-1])
    )
    for rate in (rates.safe / 3, 0.97 * rates.limit, np.array([1.0, 2.0, 0.5, 3.0])):
        theory = jll.convergence(loss, rate, optimum)
        path = jll.descend(loss, optimum + 0.01, rate, steps=200, save_every=1).path
        errors = np.linalg.norm(np.asarray(path) - np.asarray(optimum), axis=1)
        errors = errors[errors > 1e-10]
        assert theory.regime == Regime.LINEAR
        assert errors[-1] / errors[-2] == pytest.approx(float(theory.rate), 1e-3)
    assert jll.convergence(loss, 1.01 * rates.limit, optimum).regime == Regime.UNSTABLE


def test_a_point_that_is_not_a_minimum_is_refused(rng):
    saddle = Partial(
        evaluate_quadratic, draw_rotated_matrix(rng, np.linspace(-0.1, 1, 50)), np.zeros(50)
    )
    convex = Partial(evaluate_diagonal_quadratic, np.ones(2))
    for loss, point in [
        (saddle, np.zeros(50)),
        (convex, [0, 0.1]),
        (jnp.cos, 0),
        (LogLoss(0.3), 0),
    ]:
        with pytest.raises(ValueError, match="not a minimum"):
            jll.learning_rates(loss, point)
    assert np.isnan(jax.jit(lambda x: jll.learning_rates(jnp.cos, x).limit)(0.0))
    with pytest.raises(ValueError, match="optimum is needed"):
        jll.convergence(jnp.cosh, 1)


def sum_squared(w):
    return (w[0] + w[1] - 1) ** 2


def test_a_singular_hessian_uses_the_smallest_nonzero_eigenvalue(dtype):
    rates = jll.learning_rates(sum_squared, [0.5, 0.5])
    np.testing.assert_allclose((rates.optimal, rates.limit), (0.25, 0.5), 1e-6)
    assert sum_squared(jll.descend(sum_squared, [2.0, 3.0], rates.optimal, steps=2).params) < 1e-12
    theory = jll.convergence(sum_squared, 0.125, [0.5, 0.5])
    assert (theory.regime, theory.rate) == (Regime.LINEAR, pytest.approx(0.5))
    assert jll.convergence(sum_squared, 0.25, [0.5, 0.5]).regime == Regime.SUPERLINEAR
    assert jll.convergence(sum_squared, 0.5, [0.5, 0.5]).regime == Regime.UNSTABLE


def test_singular_and_regular_hessians_under_vmap_and_grad():
    def compute_rate(penalty, scale):
        def loss(w):
            return scale * (w[0] + w[1]) ** 2 / 2 + penalty * (w[0] - w[1]) ** 2 / 2

        return jll.convergence(loss, 0.25, jnp.zeros(2)).rate

    run = jax.jit(jax.vmap(jax.value_and_grad(compute_rate, 1)))
    rates, slopes = run(jnp.array([0, 0.5, 1e-4, jnp.nan]), jnp.ones(4))
    np.testing.assert_allclose(rates, [0.5, 0.75, 1 - 5e-5, np.nan])
    np.testing.assert_allclose(slopes[:3], [-0.5, 0, 0], atol=1e-12)


def softmax_loss(features, labels, w):
    return optax.softmax_cross_entropy(features @ w, labels).mean()


def test_softmax_regression(float32, rng):
    features, labels = rng.normal(size=(200, 12)), np.eye(4)[rng.integers(4, size=200)]
    with jax.enable_x64(True):
        loss, optimum = Partial(softmax_loss, features, labels), np.zeros((12, 4))
        optimum = np.asarray(jll.descend(loss, optimum, 2.0, steps=500).params)
        spectrum = np.linalg.eigvalsh(jax.jit(jax.hessian(loss))(optimum).reshape(48, 48))[12:]
    loss, optimum = jax.tree.map(lambda x: x.astype(np.float32), (loss, optimum))
    optimal = jll.learning_rates(loss, optimum).optimal
    assert optimal == pytest.approx(2 / (spectrum[0] + spectrum[-1]), 1e-5)
    theory = jll.convergence(loss, 1.0, optimum)
    assert (theory.regime, theory.rate) == (Regime.LINEAR, pytest.approx(1 - spectrum[0], 1e-5))


def reflected_quadratic(curvatures, normal, quartic, w):
    """Its Hessian at zero has the eigenvalues `curvatures`, in a basis reflected by `normal`."""
    x = w - 2 * normal * (normal @ w)
    return evaluate_diagonal_quadratic(curvatures, x) + quartic * x[0] ** 4


def analyze_quadratic(dtype, curvatures, normal, rate=0.5, quartic=0):
    data = (np.asarray(x, dtype) for x in (curvatures, normal, quartic))
    return jll.convergence(Partial(reflected_quadratic, *data), rate, np.zeros(len(normal), dtype))


@pytest.mark.parametrize("size", [6, 600])
def test_random_rank_deficient_quadratics(dtype, rng, size):
    for rank in (1, size // 2, size - 1):
        spectrum = np.r_[np.geomspace(1, 0.01, rank), np.zeros(size - rank)]
        normal = rng.normal(size=size)
        theory = analyze_quadratic(dtype, spectrum, normal / np.linalg.norm(normal))
        assert theory.regime == Regime.LINEAR
        assert 1 - theory.rate == pytest.approx(spectrum[rank - 1] / 2, 1e-4)


def sphere_and_power(coefficients, w):
    radial, quartic, curvature = coefficients
    return radial * (w[:3] @ w[:3] - 1) ** 2 + quartic * w[3] ** 4 + curvature * w[3] ** 2 / 2


@pytest.mark.parametrize("direction", [(1, 0, 0), (0.6, 0.8, 0), (0.36, -0.48, 0.8)])
@pytest.mark.parametrize("error", [0, 1e-5, 4e-4])
def test_a_curved_manifold_and_a_degenerate_minimum(dtype, direction, error):
    point = np.r_[np.multiply(direction, 1 + error), error].astype(dtype)

    def analyze(*coefficients):
        return jll.convergence(Partial(sphere_and_power, np.array(coefficients, dtype)), 0.1, point)

    for theory, expected in [(analyze(1, 0, 0), 0.2), (analyze(1, 0, 1), 0.9)]:
        assert (theory.regime, theory.rate) == (Regime.LINEAR, pytest.approx(expected, 1e-4))
    assert analyze(1, 1, 0).regime == Regime.SUBLINEAR


@pytest.mark.parametrize("size", [6, 600])
def test_a_linear_rate_near_one_is_linear(dtype, size):
    def analyze(smallest, rate=0.5, quartic=0):
        curvatures = np.r_[smallest, np.linspace(0.5, 1, size - 1)]
        return analyze_quadratic(dtype, curvatures, np.zeros(size), rate, quartic)

    for smallest in (1e-4, 1e-7, 1e-12):
        theory = analyze(smallest)
        assert theory.regime == Regime.LINEAR and theory.rate < 1
        assert theory.rate == pytest.approx(1 - smallest / 2, abs=8 * float(np.finfo(dtype).eps))
    assert analyze(0.5, 1e-20).regime == analyze(0.5, 1.9999).regime == Regime.LINEAR
    assert analyze(0, quartic=1).regime == Regime.SUBLINEAR


@pytest.mark.parametrize("p", [1e-7, 1e-30, 1 - 1e-9])
@pytest.mark.parametrize("rate", [4.0, 1e-3])
def test_a_small_curvature_in_one_variable_is_linear(dtype, p, rate):
    theory = jll.convergence(LogLoss(p), rate)
    assert theory.regime == Regime.LINEAR and theory.rate < 1
    assert theory.rate == pytest.approx(1 - rate * p * (1 - p), abs=float(np.finfo(dtype).eps))


def test_a_whole_module_as_the_optimum(lenient):
    model = eqx.nn.MLP(2, 1, 1, 0, key=jax.random.key(0))
    layer = model.layers[0]

    def loss(model):
        return sum(jnp.sum((model(x) - layer(x)) ** 2) for x in jnp.eye(2))

    # The Hessian is twice the Gram matrix of the rows (1, 0, 1) and (0, 1, 1): 0, 2 and 6.
    rates = jll.learning_rates(loss, model)
    np.testing.assert_allclose((rates.optimal, rates.limit), (1 / 4, 1 / 3), 1e-6)
