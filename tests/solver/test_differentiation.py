"""Derivatives through `solve`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import draw_regression
from scipy.special import expit

import jaxlogloss as jll


def optimum(p):
    return jll.solve(jll.LogLoss(p), 0.0, 4.0, tol=1e-13).params


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
def test_first_and_second_derivatives_of_the_logit(inner, outer):
    p = np.array([0.3, 0.6])
    first, second = jax.jit(jax.vmap(lambda p: (inner(optimum)(p), outer(inner(optimum))(p))))(p)
    np.testing.assert_allclose(first, 1 / (p * (1 - p)), 1e-11)
    np.testing.assert_allclose(second, (2 * p - 1) / (p * (1 - p)) ** 2, 1e-11)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_a_run_that_did_not_converge_has_nan_derivatives(differentiate):
    def derivative(p, rate):
        return differentiate(lambda p: jll.solve(jll.LogLoss(p), 1.0, rate).params)(p)

    cycling, converged = jax.vmap(derivative)(jnp.array([0.5, 0.5]), jnp.array([20.0, 4.0]))
    assert np.isnan(cycling) and converged == pytest.approx(4)


def test_captured_values_and_the_final_loss():
    def solution(a, index):
        return jll.solve(lambda w: (w["x"] - a[index] ** 2) ** 2 + a[0], {"x": 0.0}, 0.3)

    a = jnp.array([1.0, 3.0])
    np.testing.assert_allclose(jax.jit(jax.grad(lambda *x: solution(*x).params["x"]))(a, 1), [0, 6])
    np.testing.assert_allclose(jax.grad(lambda a: solution(a, 1).loss)(a), [1, 0], atol=1e-12)


def test_the_optimum_does_not_depend_on_the_start_or_the_rate():
    assert jax.grad(lambda x, a: jll.solve(jll.LogLoss(0.3), x, a).params, (0, 1))(1.0, 4.0) == (
        0,
        0,
    )


def test_a_regression_matches_dense_linear_algebra(rng):
    features, labels = draw_regression(rng)

    def fit(l2):
        loss = jll.LogisticRegressionLoss(features, labels, l2=l2)
        return jll.solve(loss, np.zeros(4), tol=1e-13).params

    def exact_slope(l2):
        w = np.asarray(fit(l2))
        hessian = features.T * expit(features @ w) * expit(-features @ w) @ features / 60
        return -np.linalg.solve(hessian + l2 * np.eye(4), w)

    np.testing.assert_allclose(jax.jacrev(fit)(0.1), exact_slope(0.1), 1e-10)
    bend = (exact_slope(0.1 + 1e-5) - exact_slope(0.1 - 1e-5)) / 2e-5
    np.testing.assert_allclose(jax.jit(jax.hessian(fit))(0.1), bend, 1e-6)


def test_predictions_are_differentiable_despite_a_duplicate_column(rng):
    features, labels = draw_regression(rng)

    def first_logit(labels, features):
        loss = jll.LogisticRegressionLoss(features, labels)
        return features[0] @ jll.solve(loss, np.zeros(features.shape[1])).params

    single, double = (
        jax.grad(first_logit)(labels.astype(float), x)
        for x in (features, features[:, [0, 0, 1, 2, 3]])
    )
    np.testing.assert_allclose(double, single, atol=1e-7)
