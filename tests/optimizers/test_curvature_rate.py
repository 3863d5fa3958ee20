"""`curvature_rate` in a plain Optax loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import (
    compute_squared_error,
    draw_regression,
    draw_rotated_matrix,
    evaluate_quadratic,
    init_network,
    predict,
    train,
)
from sklearn.datasets import load_digits

import jaxlogloss as jll
from jaxlogloss._core.jaxprs import iterate_equations


def compute_rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def compute_oscillating_loss(x):
    return jnp.sum(x**2 / 10 + jnp.sin(5 * x))


def compute_absolute_error(x):
    return jnp.sum(jnp.abs(x - 1))


@pytest.mark.parametrize(
    "loss", [compute_rosenbrock, compute_oscillating_loss, compute_absolute_error]
)
def test_curvature_rate_never_raises_the_loss(dtype, rng, loss):
    starts = jnp.asarray(rng.normal(size=(50, 3)) * 10 ** rng.uniform(-1, 2, (50, 1)), dtype)
    paths = jax.vmap(lambda x: train(jll.curvature_rate(), loss, x, 200)[2])(starts)
    values = np.asarray(jax.vmap(jax.vmap(loss))(paths))
    assert np.all(np.diff(values) <= 64 * np.finfo(dtype).eps * (1 + abs(values[:, :-1])))
    assert np.all(values[:, -1] < values[:, 0])


def test_curvature_rate_finds_the_optimal_rate():
    _, state, _ = train(jll.curvature_rate(), jll.LogLoss(0.3), jnp.array(5.0), 9)
    assert state.learning_rate == pytest.approx(1 / 0.21, 1e-3)


def test_curvature_rate_crosses_a_flat_tail():
    x, _, _ = train(jll.curvature_rate(), jll.LogLoss.from_logit(-100), jnp.array(0.0), 999)
    assert x == pytest.approx(-100, abs=1e-8)


@pytest.mark.parametrize("offset", [0, 1, 1e4])
def test_cancellation_in_a_float32_loss_does_not_stop_it(float32, rng, offset):
    loss = jll.LogisticRegressionLoss(*draw_regression(rng, 200), l2=0.01)
    best = jll.solve(loss, np.zeros(4), 1 / loss.curvature_bound, tol=1e-5)

    def compute_excess_loss(w):
        return (loss(w) + offset) - (best.loss + offset)

    result = train(jll.curvature_rate(), compute_excess_loss, jnp.zeros(4), 100)[0]
    np.testing.assert_allclose(result, best.params, atol=1e-4)


def test_the_state_can_supply_the_next_gradient(rng):
    loss = jll.LogisticRegressionLoss(*draw_regression(rng))
    optimizer, w = jll.curvature_rate(loss), jnp.zeros(4)
    state = optimizer.init(w)
    for _ in range(6):
        value, grad = optax.value_and_grad_from_state(loss)(w, state=state)
        updates, state = optimizer.update(grad, state, w, value=value)
        w = optax.apply_updates(w, updates)
    np.testing.assert_allclose(w, train(optimizer, loss, jnp.zeros(4), 6)[0], 1e-9)


@pytest.mark.parametrize("batch", [16, 128])
def test_minibatches_of_digits_match_tuned_sgd(float32, rng, batch):
    x, y = load_digits(return_X_y=True)
    order = rng.permutation(len(y))
    x, y = jnp.asarray(x[order] / 16), jnp.asarray(y[order])
    batches = rng.integers(0, 1200, (30 * 1200 // batch, batch))

    def loss(params, rows):
        return optax.softmax_cross_entropy_with_integer_labels(
            predict(params, x[rows]), y[rows]
        ).mean()

    def measure_accuracy(optimizer, params):
        def step(carry, rows):
            params, state = carry
            grads = jax.grad(loss)(params, rows)
            updates, state = optimizer.update(grads, state, params, value_fn=loss, rows=rows)
            return (optax.apply_updates(params, updates), state), None

        params = jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]
        return np.mean(np.argmax(predict(params, x[1200:]), axis=1) == y[1200:])

    start = init_network(rng, 64, 32, 10)
    tuned = max(measure_accuracy(optax.sgd(rate), start) for rate in [0.03, 0.1, 0.3, 1, 3])
    assert measure_accuracy(jll.curvature_rate(), start) >= tuned - 0.01 > 0.9


@pytest.mark.parametrize("decay", [2.0, 1e-3, 50.0])
def test_weight_decay_moves_the_minimizer(dtype, decay):
    optimizer = optax.chain(optax.add_decayed_weights(decay), jll.curvature_rate())
    starts = jnp.array([-4.0, 0.0, 2.5, 3.0, 9.0])
    ends = jax.vmap(lambda x: train(optimizer, lambda x: (x - 3) ** 2, x, 30)[0])(starts)
    np.testing.assert_allclose(ends, 6 / (2 + decay), 1e-5)


FIRST_LEAF, SECOND_LEAF = (True, False), (False, True)
CHAINS = {  # The transformations in front, and the decay that they give each of two leaves.
    "masked": ([optax.add_decayed_weights(0.5, FIRST_LEAF)], (0.5, 0)),
    "two decays": (
        [optax.add_decayed_weights(0.5), optax.add_decayed_weights(3.0, SECOND_LEAF)],
        (0.5, 3.5),
    ),
    "clipped": ([optax.add_decayed_weights(0.5), optax.clip_by_global_norm(0.3)], (0.5, 0.5)),
    "negated": ([optax.add_decayed_weights(0.5), optax.sgd(0.1)], (0.5, 0.5)),
    "Adam without decay": ([optax.adam(0.01)], (0, 0)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_random_chains_reach_the_ridge_solution(lenient, rng, name):
    transformations, decays = CHAINS[name]
    optimizer = optax.chain(*transformations, jll.curvature_rate())
    matrices = np.stack([draw_rotated_matrix(rng, 10 ** rng.uniform(-1, 1, 10)) for _ in range(20)])
    centers, starts = 3 * rng.normal(size=(2, 20, 10))

    def fit(matrix, center, start):
        def loss(params):
            return evaluate_quadratic(matrix, center, jnp.concatenate(params))

        params, state, _ = train(optimizer, loss, (start[:5], start[5:]), 1000)
        return jnp.concatenate(params), state[-1].value - loss(params)

    ends, value_errors = jax.vmap(fit)(matrices, centers, starts)
    penalized = matrices + np.diag(np.repeat(decays, 5))
    expected = np.linalg.solve(penalized, matrices @ centers[..., None])[..., 0]
    np.testing.assert_allclose(ends, expected, atol=1e-4)
    np.testing.assert_allclose(value_errors, 0, atol=1e-10)  # The state holds the loss alone.


def test_training_continues_when_value_fn_has_another_dropout_key(rng):
    x = rng.normal(size=(64, 8))
    y = x @ rng.normal(size=(8, 1))

    def loss(params, key):
        mask = jax.random.bernoulli(key, 0.8, (64, 32)).astype(float) / 0.8
        return jnp.mean((jnp.tanh(x @ params["hidden"]) * mask @ params["output"] - y) ** 2)

    def fit(is_same_key):
        def step(carry, keys):
            params, state = carry
            key = jnp.where(is_same_key, keys[0], keys[1])
            grads = jax.grad(loss)(params, keys[0])
            updates, state = optimizer.update(grads, state, params, value_fn=loss, key=key)
            return (optax.apply_updates(params, updates), state), None

        keys = jax.random.split(jax.random.key(0), (500, 2))
        (params, state), _ = jax.lax.scan(step, (start, optimizer.init(start)), keys)
        return compute_squared_error(x, y, params), state.learning_rate

    optimizer, start = jll.curvature_rate(), init_network(rng, 8, 32)
    errors, rates = jax.vmap(fit)(jnp.array([True, False]))
    assert errors[1] < 3 * errors[0] < 0.05 * compute_squared_error(x, y, start)
    assert rates[1] > rates[0] / 3


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_forward_derivatives_equal_finite_differences(decay):
    optimizer = optax.chain(optax.add_decayed_weights(decay), jll.curvature_rate())

    @jax.jit
    def fit(start, center):
        return train(optimizer, lambda x: jnp.sum(jnp.cosh(x - center)), start, 4)[0]

    center, tangent = jnp.array([0.3, -1.0, 2.0]), jnp.array([1.0, 0.5, -0.3])
    for start in (jnp.array([1.5, 0.0, -0.7]), jnp.zeros(3)):
        _, actual = jax.jvp(partial(fit, start), (center,), (tangent,))
        ends = [fit(start, center + step * tangent) for step in (1e-6, -1e-6)]
        np.testing.assert_allclose(actual, (ends[0] - ends[1]) / 2e-6, atol=1e-6)
    for start in (jnp.zeros(3), center):
        assert np.isfinite(jax.jvp(fit, (start, center), (tangent, tangent))[1]).all()


def test_the_program_has_two_copies_of_the_loss_and_few_operations_per_leaf():
    def loss(params):
        return jnp.sum(jax.lax.erf(jnp.stack(params) @ jnp.ones((3, 3))))

    def trace_update(leaf_count):
        params, optimizer = [jnp.ones(3)] * leaf_count, jll.curvature_rate(loss)
        jaxpr = jax.make_jaxpr(optimizer.update)(params, optimizer.init(params), params)
        return list(iterate_equations(jaxpr.jaxpr))

    def count_primitives(equations, *names):
        return sum(equation.primitive.name in names for equation in equations)

    few, many = trace_update(2), trace_update(50)
    arithmetic = "reduce_sum", "reduce_max", "mul", "div", "sub", "select_n"
    assert count_primitives(few, *arithmetic) == count_primitives(many, *arithmetic)
    assert count_primitives(many, "erf") == 2
    precisions = [x.params["precision"] for x in many if x.primitive.name == "dot_general"]
    assert set(precisions) == {(jax.lax.Precision.HIGHEST,) * 2}
