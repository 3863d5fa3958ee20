"""`solve` on many parameters, and the regression loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from jax.tree_util import Partial
from problems import (
    add_intercept,
    compute_squared_error,
    draw_regression,
    draw_rotated_matrix,
    evaluate_diagonal_quadratic,
    evaluate_quadratic,
    fit_unpenalised,
    init_network,
    load_spector,
    make_period_four_regression,
)
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import jaxlogloss as jll
from jaxlogloss import LogisticRegressionLoss, LogLoss, Status


def test_reproduces_stata_on_the_spector_data():
    loss = LogisticRegressionLoss(*load_spector())
    fit = jll.solve(loss, [0, 0, 0, 0])
    assert fit.status == Status.CONVERGED
    np.testing.assert_allclose(fit.params, [2.82611297, 0.09515767, 2.37868773, -13.02134832], 1e-6)
    curvatures = jll.curvature_range(loss, fit.params)
    np.testing.assert_allclose(curvatures, (0.00122815158, 70.1651670159), 1e-7)
    assert jll.learning_rates(loss).safe_limit == pytest.approx(0.0157856815, 1e-8)


def test_a_slow_run_blames_conditioning_only_when_that_is_why():
    features, labels = load_spector()
    raw = jll.solve(LogisticRegressionLoss(features, labels), np.zeros(4), 0.01)
    scaled = LogisticRegressionLoss(add_intercept(features.iloc[:, :3]), labels)
    timid = jll.solve(scaled, np.zeros(4), 1e-5)
    assert raw.status == timid.status == Status.MAX_STEPS
    assert "standardising" in str(raw) and "standardising" not in str(timid)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, BCOO.fromdense])
def test_reproduces_scikit_learn(lenient, rng, container):
    features, labels = load_breast_cancer(return_X_y=True)
    features, weights = add_intercept(features), rng.uniform(0, 2, len(labels))
    theirs = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-13)
    theirs.fit(features, labels, weights)
    loss = LogisticRegressionLoss(
        container(features), pd.Series(labels == 1), l2=1 / weights.sum(), weights=weights
    )
    fit = jll.solve(loss, np.zeros(31))
    assert fit.status == Status.CONVERGED
    np.testing.assert_allclose(fit.params, theirs.coef_[0], 0, 1.6e-8)
    gram = features.T * weights @ features / weights.sum()
    assert loss.curvature_bound == pytest.approx(
        np.linalg.eigvalsh(gram)[-1] / 4 + 1 / weights.sum()
    )


def test_soft_labels_and_offsets(rng):
    features, offsets, truth = rng.normal(size=(60, 4)), rng.normal(size=60), rng.normal(size=4)
    loss = LogisticRegressionLoss(features, expit(features @ truth + offsets), offsets=offsets)
    fit = jll.solve(loss, np.full(4, 30), 1 / loss.curvature_bound)
    np.testing.assert_allclose(fit.params, truth, 0, 1.5e-8)


@pytest.mark.parametrize("rate", [None, 1.0])
def test_separable_data_never_converges(dtype, rate):
    features, labels = load_breast_cancer(return_X_y=True)
    steep = np.where(labels[:, None], 1e5, -1e5) + features
    for columns in (features, add_intercept(features)[:, :30], steep):
        solution = jll.solve(
            LogisticRegressionLoss(columns, labels), np.zeros(30), rate, max_steps=3000
        )
        assert solution.status in (Status.MAX_STEPS, Status.STALLED)


def test_a_rate_below_the_local_limit_can_cycle():
    loss = make_period_four_regression()
    limit = jll.learning_rates(loss, jll.solve(loss, [0]).params).limit
    assert 6.50555826631 / limit == pytest.approx(0.95)
    solution = jll.solve(loss, [10], 6.50555826631)
    assert (solution.status, solution.period) == (Status.CYCLE, 4)


@pytest.mark.parametrize("automatic", [False, True])
def test_converged_keeps_its_promise_when_ill_conditioned(dtype, rng, automatic):
    eps, count = np.finfo(dtype).eps, 300
    spectra = 10 ** -(
        rng.uniform(0, 1, (count, 6)) * rng.uniform(0, -np.log10(eps) - 2.5, (count, 1))
    )
    spectra[:, 0] = 1
    matrices = np.stack([draw_rotated_matrix(rng, spectrum) for spectrum in spectra]).astype(dtype)
    centers = rng.normal(size=(count, 6)).astype(dtype)
    starts = (
        centers + rng.normal(size=(count, 6)) * eps ** rng.uniform(0, 0.5, (count, 1))
    ).astype(dtype)

    def run(matrix, center, start):
        return jll.solve(
            Partial(evaluate_quadratic, matrix, center),
            start,
            None if automatic else 1,
            max_steps=2000,
        )

    solution = jax.vmap(run)(matrices, centers, starts)
    converged = np.asarray(solution.status) == Status.CONVERGED
    distance = abs(np.asarray(solution.params) - centers).max(axis=1)
    assert 30 < converged.sum() < count
    assert np.all(distance[converged] <= eps**0.5 + 10 * eps)
    assert np.all(converged[distance < 0.9 * eps**0.5])
    assert not np.any(np.asarray(solution.status) == Status.CYCLE)


def test_badly_scaled_columns_do_not_pass_for_singular(float32, rng):
    features, labels = draw_regression(rng)
    scales = np.array([1e3, 1, 1, 1e-2])
    solution = jll.solve(LogisticRegressionLoss(features * scales, labels), np.zeros(4))
    assert abs(solution.params - fit_unpenalised(features, labels) / scales).max() > 1
    assert solution.status != Status.CONVERGED


def add_two_losses(first, second, x):
    return first(x[0]) + second(x[1])


@pytest.mark.parametrize("start", [-60.0, -1000.0])
def test_one_coordinate_on_a_flat_tail_is_not_overlooked(start):
    loss = Partial(add_two_losses, LogLoss(0.3), LogLoss.from_logit(-100))
    assert jll.solve(loss, [0, start], 4).status == Status.STALLED


def test_a_flat_direction_is_judged_by_distance():
    solution = jll.solve(lambda w: w[0] ** 2 + w[1] ** 4, [1, 0.7], tol=1e-3, max_steps=10**5)
    assert solution.status == Status.CONVERGED and abs(solution.params).max() <= 1e-3


def test_cycles_of_many_parameters(dtype):
    def verdict(first, second):
        loss = Partial(add_two_losses, LogLoss(0.3), LogLoss(0.3))
        solution = jll.solve(loss, [0, 0.5], [first, second])
        return solution.status, solution.period

    assert verdict(10, 4) == (Status.CYCLE, 2)
    assert verdict(10, 20) == (Status.CYCLE, 6)
    assert verdict(20, 12.8) == (Status.CYCLE, 6)  # On the way it looks like period 12.
    assert verdict(9.5238, 4) == (Status.MAX_STEPS, 0)
    slow_drift = 1e-5 if dtype is np.float32 else 1e-10
    assert verdict(10, slow_drift) == (Status.MAX_STEPS, 0)


def test_a_cycle_is_found_although_its_laps_stretch_some_directions():
    features, labels = load_breast_cancer(return_X_y=True)
    loss, start = LogisticRegressionLoss(add_intercept(features), labels, l2=0.01), np.zeros(31)
    limit = jll.learning_rates(loss, jll.solve(loss, start).params).limit
    for excess in [1.005, 1.02, 1.05]:
        solution = jll.solve(loss, start, excess * limit)
        assert (solution.status, solution.period) == (Status.CYCLE, 2)


def test_cycles_of_random_regressions_agree_with_dense_multipliers(dtype, rng):
    count, start = 300, np.zeros(4)
    problems = [draw_regression(rng, rows=30) for _ in range(count)]
    features, labels = map(np.stack, zip(*problems, strict=True))
    features, rates = features.astype(dtype), rng.uniform(5, 25, count).astype(dtype)

    def run(features, labels, rate):
        solution = jll.solve(LogisticRegressionLoss(features, labels, l2=0.02), start, rate)
        return solution.params, solution.period

    def judge(features, labels, rate, x, period):
        """In plain float64: the orbit that `x` leads to, and its largest multiplier per step."""
        path = [x.astype(float)]
        for _ in range(1000):
            x = path[-1]
            path.append(x - rate * ((expit(features @ x) - labels) @ features / 30 + 0.02 * x))
        back = np.flatnonzero(abs(path[-2:-66:-1] - path[-1]).max(axis=1) < 1e-6)
        period = period or (back[0] + 1 if back.size else 0)
        jacobian = np.eye(4)
        for x in path[len(path) - period :]:
            curvatures = expit(features @ x) * expit(-features @ x) / 30
            hessian = features.T * curvatures @ features + 0.02 * np.eye(4)
            jacobian -= rate * hessian @ jacobian
        radius = abs(np.linalg.eigvals(jacobian)).max() ** (1 / max(period, 1))
        return period, radius, abs(path[-1 - period] - path[-1]).max(), abs(path[period] - path[0])

    ends, periods = map(np.asarray, jax.vmap(run)(features, labels, rates))
    assert np.sum(periods > 0) > count / 3
    for *problem, reported in zip(features, labels, rates, ends, periods, strict=True):
        period, radius, late_gap, gap = judge(*problem, reported)
        if reported:
            assert radius < 1 and max(late_gap, *gap) < np.finfo(dtype).eps ** 0.5
        else:
            assert period < 2 or radius > 0.99


@pytest.mark.parametrize("size", [2, 100])
def test_a_saddle_stalls_a_run_that_cannot_leave_it(size):
    loss = Partial(evaluate_diagonal_quadratic, np.r_[np.linspace(1, 2, size - 1), -0.5])
    assert jll.solve(loss, np.r_[np.ones(size - 1), 0], 0.1).status == Status.STALLED
    assert jll.solve(loss, np.zeros(size), 0.1).status == Status.STALLED
    assert jll.solve(loss, np.r_[np.ones(size - 1), 1e-20], 0.3).status == Status.DIVERGED


@pytest.mark.parametrize("rate", [None, 1.0])
def test_collinear_columns_converge(dtype, rng, rate):
    features, labels = draw_regression(rng, 200, 3)
    levels = np.eye(3)[rng.integers(3, size=200)]
    columns = np.c_[features, features[:, 0], levels, np.ones(200), np.zeros(200)]
    solution = jll.solve(LogisticRegressionLoss(columns, labels), np.zeros(9), rate)
    independent = np.c_[features, levels]
    miss = columns @ solution.params - independent @ fit_unpenalised(independent, labels)
    assert solution.status == Status.CONVERGED
    assert abs(np.linalg.pinv(columns) @ miss).max() <= 1.1 * np.finfo(dtype).eps ** 0.5


@pytest.mark.parametrize("rate", [None, 0.1])
def test_an_overparameterised_network_converges(dtype, rng, rate):
    for _ in range(4):
        x, y = rng.normal(size=(6, 5)).astype(dtype), rng.normal(size=(6, 1)).astype(dtype)
        solution = jll.solve(Partial(compute_squared_error, x, y), init_network(rng, 5, 16), rate)
        assert solution.status == Status.CONVERGED
        assert solution.loss < 100 * np.finfo(dtype).eps


def test_the_automatic_rate_survives_cancellation(float32, rng):
    features, labels = draw_regression(rng, 2000, 8)
    exact = fit_unpenalised(features, labels)
    loss = LogisticRegressionLoss(features, labels)

    def excess(loss, scale, best, w):
        return scale * loss(w) - scale * best

    for scale in (1.0, 3000.0, 1e-6):
        for start in (np.zeros(8), exact + 1e-3):
            solution = jll.solve(Partial(excess, loss, scale, loss(exact)), start, tol=1e-5)
            assert solution.status == Status.CONVERGED and solution.steps < 40
            np.testing.assert_allclose(solution.params, exact, 0, 1.2e-5)


def test_bfloat16_parameters_stay_bfloat16():
    solution = jll.solve(lambda w: jnp.sum((w - 1) ** 2), jnp.zeros(3, jnp.bfloat16), 0.2)
    assert solution.status == Status.CONVERGED
    assert solution.params.dtype == solution.loss.dtype == jnp.bfloat16
