"""`track_sharpness` and `track_stability` against known and dense spectra."""

import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from problems import (
    compute_squared_error,
    evaluate_diagonal_quadratic,
    init_network,
    train,
)

import jaxlogloss as jll


def test_tracked_sharpness_follows_the_dense_hessian_to_the_edge_of_stability(rng):
    x = rng.normal(size=(20, 2))
    loss, rate = Partial(compute_squared_error, x, np.sin(3 * x[:, :1])), 0.2
    optimizer = optax.chain(jll.track_sharpness(), jll.constant_rate(rate))
    start = init_network(rng, 2, 16)
    restore = ravel_pytree(start)[1]
    dense = jax.jit(jax.hessian(lambda vector: loss(restore(vector))))
    params, state, tracked, expected = start, optimizer.init(start), [], []
    ten_steps = jax.jit(lambda params, state: train(optimizer, loss, params, 10, state)[:2])
    for _ in range(400):
        expected.append(np.linalg.eigvalsh(dense(ravel_pytree(params)[0]))[-1])
        params, state = ten_steps(params, state)
        tracked.append(optax.tree.get(state, "sharpness"))
    error = 1 - np.array(tracked) / expected
    assert error.min() > -1e-9 and np.quantile(error, 0.95) < 0.01 and error[0] < 1e-6
    assert error.max() < 0.02
    assert expected[0] < 1.6 / rate and np.median(tracked[-50:]) == pytest.approx(2 / rate, 0.05)


def test_tracked_sharpness_moves_on_when_another_eigenvalue_overtakes():
    def loss(x, time):
        return jnp.sum(jnp.linspace(-3, 1, 200).at[0].set(time) * x**2) / 2

    tracker, x = jll.track_sharpness(every=1), jnp.ones(200)
    state = tracker.init(x)
    update = jax.jit(lambda state, time: tracker.update(x, state, x, value_fn=loss, time=time))
    for time in np.linspace(0, 2, 100):
        updates, state = update(state, time)
        assert state.sharpness <= max(1, time) + 1e-12
        assert state.sharpness == pytest.approx(max(1, time), 0.01)
    np.testing.assert_array_equal(updates, x)


@pytest.mark.parametrize("jump", [False, True])
def test_one_of_many_eigenvalues_overtakes_the_largest(dtype, rng, jump):
    tracker, x = jll.track_sharpness(every=1), jnp.ones(10_000)
    spectrum = jnp.asarray(rng.uniform(0, 0.9, 10_000)).at[0].set(1)
    rising = np.repeat([0.5, 1.03, 0.5, 1.2], 10) if jump else np.linspace(0.8, 1.2, 40)

    def step(state, eigenvalue):
        loss = Partial(evaluate_diagonal_quadratic, spectrum.at[77].set(eigenvalue))
        _, state = tracker.update(x, state, x, value_fn=loss)
        return state, (state.sharpness, state.direction[77])

    _, (tracked, components) = jax.lax.scan(step, tracker.init(x), jnp.asarray(rising))
    np.testing.assert_allclose(tracked, np.maximum(1, rising), 0.02)
    assert abs(components[-1]) > 0.99


@pytest.mark.parametrize(
    "inner", [optax.sgd(0.3, 0.9), optax.adamw(0.01, weight_decay=1.0)], ids=["momentum", "AdamW"]
)
def test_tracked_stability_equals_the_ratio_and_leaves_training_unchanged(lenient, rng, inner):
    x = rng.normal(size=(20, 2))
    loss, start = Partial(compute_squared_error, x, np.sin(3 * x[:, :1])), init_network(rng, 2, 16)
    optimizer = jll.track_stability(inner, every=5)

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, value_fn=loss)
        return (optax.apply_updates(params, updates), state), (params, state)

    _, (path, states) = jax.lax.scan(step, (start, optimizer.init(start)), length=200)
    chex.assert_trees_all_close(
        *jax.tree.map(lambda x: x[:50], (path, train(inner, loss, start, 50)[2])), atol=1e-8
    )
    refreshes = jax.tree.map(lambda x: x[::5], (path, states))
    expected = jax.vmap(lambda x, state: jll.compute_stability_ratio(loss, x, optimizer, state))(
        *refreshes
    )
    np.testing.assert_allclose(states.stability_ratio, np.repeat(expected, 5), 0.02)


def test_tracking_an_optimizer_that_has_no_ratio():
    optimizer, x = jll.track_stability(optax.lion(0.1), lambda x: x @ x), jnp.ones(2)
    with pytest.raises(ValueError, match="ScaleByLionState"):
        optimizer.update(x, optimizer.init(x), x)
    updates, state = jax.jit(optimizer.update)(x, optimizer.init(x), x)
    assert np.isnan(state.stability_ratio) and np.all(updates < 0)
    with pytest.raises(TypeError, match="optimizer must be an Optax transformation"):
        jll.track_stability(optax.adam)


def test_a_tracked_run_has_a_reverse_derivative():
    def fit(rate):
        return train(jll.track_stability(optax.sgd(rate)), jnp.square, jnp.ones(()), 3)[0]

    assert jax.grad(fit)(0.1) == pytest.approx(-6 * 0.8**2)


@pytest.mark.parametrize("name", ["track_sharpness", "curvature_rate"])
def test_states_of_the_first_release_resume(float32, name):
    def loss(params):
        return jnp.sum(jnp.array([1.0, 3.0, 0.5]) * jnp.cosh(params["w"] - 1))

    path, start = Path(__file__).parents[1] / "data/format_1" / f"{name}_state", {"w": jnp.zeros(3)}
    optimizer = optax.chain(jll.track_sharpness(every=2), optax.sgd(0.1))
    optimizer = optax.chain(jll.curvature_rate()) if name == "curvature_rate" else optimizer
    template, *other_states = optimizer.init(start)
    restored = serialization.from_bytes(template, path.with_suffix(".msgpack").read_bytes())
    chex.assert_trees_all_equal(restored, pickle.loads(path.with_suffix(".pickle").read_bytes()))
    params, (state, *_), _ = train(optimizer, loss, start, 300, (restored, *other_states))
    np.testing.assert_allclose(params["w"], 1, 1e-4)
    if name == "track_sharpness":
        assert state.steps == 303 and state.sharpness == pytest.approx(3, 0.02)
