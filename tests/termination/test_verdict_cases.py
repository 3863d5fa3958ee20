"""Everyday input on which a naive check gives the wrong verdict."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jaxlogloss as jll
from benchmarks.verdict_problems import FAMILIES, count_verdicts, fit_by_newton, run_family
from jaxlogloss import Diagnosis, LogisticRegressionLoss, Status

pytestmark = pytest.mark.usefixtures("lenient")


@pytest.mark.parametrize("name", FAMILIES)
def test_no_false_verdict_on_random_problems(dtype, name):
    solutions, distances = run_family(FAMILIES[name], 1, 128, dtype)
    counts = count_verdicts(solutions, distances)
    assert counts.false == 0 and not np.any(solutions.status == Status.CYCLE)
    if "saddles" not in name:
        # Float32 cannot resolve the worst of these problems, and says so.
        assert counts.converged > 20
        assert counts.missed <= counts.converged * (0.25 if dtype is np.float32 else 0.05)


def test_unscaled_columns_are_fitted_or_not_converged(float32):
    solution = jll.solve(LogisticRegressionLoss([[1, -1e5], [1, 2e5]], [0.6, 0.9]), np.zeros(2))
    assert solution.status != Status.CONVERGED and "standardising" in str(solution)
    assert solution.error == pytest.approx(1.0027, 0.02)


def test_a_year_and_an_amount_need_standardising(float32):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        year, amount = rng.integers(2000, 2021, 200), rng.normal(5e4, 1e4, 200)
        features = np.c_[np.ones(200), year, amount]
        labels = (year - 2010) / 6 + (amount - 5e4) / 1e4 + rng.logistic(size=200) > 0
        solution = jll.solve(LogisticRegressionLoss(features, labels), np.zeros(3), max_steps=500)
        assert abs(solution.params - fit_by_newton(features[None], labels[None])).max() > 1
        assert solution.status != Status.CONVERGED and "standardising" in str(solution)


@pytest.mark.parametrize(
    ("features", "labels"),
    [
        ([[1, 0], [1, 0], [0, 1], [0, 1]], [0, 1, 1, 1]),
        ([[1, 0], [1, 1], [1, 2], [1, 3]], [0, 0, 1, 1]),
        ([[1, 0], [1, 0], [1, 1], [1, 1]], [0, 1, 1, 1]),
    ],
)
def test_separable_classes_have_no_minimiser(dtype, features, labels):
    solution = jll.solve(LogisticRegressionLoss(features, labels), np.zeros(2))
    assert solution.status != Status.CONVERGED and solution.error == np.inf
    assert "separable" in str(solution)


def evaluate_deep_network(x, y, weights):
    for layer in weights[:-1]:
        x = jnp.tanh(x @ layer)
    return jnp.mean((x @ weights[-1] - y) ** 2)


@pytest.mark.parametrize(
    ("loss", "start"),
    [
        (lambda w: (1e3 * w[0] - 1) ** 2 + (w[1] * w[2] - 1) ** 2, [0.0, 0.0, 0.0]),
        (lambda w: w[0] ** 2 - w[1] ** 4, [1.0, 0.0]),
        (lambda w: w[0] ** 2 + w[1] ** 3 + 5, [1.0, 0.0]),
        (lambda w: (jnp.prod(w) - 1) ** 2, [0.0] * 4),
        (
            Partial(evaluate_deep_network, np.eye(3), np.arange(3.0)),
            [np.zeros((3, 4)), np.zeros((4, 4)), np.zeros(4)],
        ),
    ],
    ids=["scaled", "quartic", "cubic", "product", "network"],
)
def test_a_saddle_is_stalled(float32, loss, start):
    solution = jll.solve(loss, start)
    assert solution.status == Status.STALLED and solution.diagnosis & Diagnosis.SADDLE
    assert "a point nearby is lower" in str(solution) and solution.error == np.inf


def test_an_exactly_flat_minimum_converges(float32):
    for start, rate in [(0.0, None), (0.0, 0.9), (7.0, 0.9)]:
        solution = jll.solve(lambda x: jnp.maximum(0, 1 - x) ** 2, start, rate)
        assert solution.status == Status.CONVERGED and solution.params >= 1 - 3.5e-4


def test_an_algebraic_tail_is_no_minimum(float32):
    assert jll.solve(lambda x: 1 / x, 1e25, 1.0).status == Status.STALLED


@pytest.mark.parametrize(("center", "start"), [(1000.0, 992.0), (0.0, 0.01), (1e5, 99_990.0)])
def test_a_neutral_cycle_far_from_the_origin(float32, center, start):
    solution = jll.solve(lambda x: (x - center) ** 2, start, 1.0)
    assert (solution.status, solution.period) == (Status.CYCLE, 2)


def test_dead_units_are_reported_as_flat(float32, rng):
    x, y = jnp.asarray(rng.uniform(1, 2, (8, 2))), jnp.ones(8)

    def loss(params):
        return jnp.mean((jax.nn.relu(x @ params["hidden"]) @ params["output"] - y) ** 2)

    solution = jll.solve(loss, {"hidden": np.ones((2, 3)), "output": np.ones(3)}, 1.0)
    assert solution.status == Status.CONVERGED and np.all(x @ solution.params["hidden"] < 0)
    assert f"from {solution.initial_loss:.6g} to 1." in str(solution) and "flat" in str(solution)


def test_separable_rows_in_chunks_have_no_minimiser(float32):
    def batch_loss(w, batch):
        return optax.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1]).mean()

    data = np.repeat(np.eye(2), 4, axis=0), np.array([0.0, 1, 0, 1, 1, 1, 1, 1])
    solution = jll.solve(jll.DatasetLoss(batch_loss, data, chunk_size=2), [0.0, 200.0], 1.0)
    assert solution.status == Status.STALLED and "separable" in str(solution)


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.gelu])
def test_saturated_hidden_units_are_no_tail(float32, rng, activation):
    def fit(x, y, hidden, output):
        def loss(params):
            return jnp.mean((activation(3 * x @ params[0]) @ params[1] - y) ** 2)

        solution = jll.solve(loss, [hidden / 2, output / 4], max_steps=3000)
        return solution, jnp.abs(3 * x @ solution.params[0]).max()

    arrays = [rng.normal(size=(16, *shape)) for shape in [(6, 5), (6,), (5, 16), (16,)]]
    solutions, largest_inputs = jax.jit(jax.vmap(fit))(*arrays)
    assert np.mean(largest_inputs > 6) > 0.9 and np.all(solutions.status == Status.CONVERGED)
    assert np.all(solutions.loss < 1e-4)
