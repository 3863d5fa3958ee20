import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import jaxlogloss as jll
from jaxlogloss import DatasetLoss, Status, Trend

pytestmark = pytest.mark.usefixtures("lenient")


def compute_squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


@pytest.fixture
def data(rng):
    features = rng.normal(size=(103, 3))
    return features, features @ [1.0, -2.0, 0.5] + rng.normal(size=103)


def get_rows(loss, steps):
    return np.asarray(jax.vmap(loss.get_batch)(jnp.asarray(steps)))


@pytest.mark.parametrize("chunk_size", [1, 10, 103, 500])
def test_the_whole_loss_weights_a_short_last_chunk(data, chunk_size):
    loss, w = DatasetLoss(compute_squared_error, data, chunk_size=chunk_size), jnp.ones(3)
    expected = jax.value_and_grad(compute_squared_error)(w, data)
    np.testing.assert_allclose(np.r_[*jax.value_and_grad(loss)(w)], np.r_[*expected], 1e-12)


@settings(max_examples=8)
@given(st.integers(1, 300), st.floats(0, 1), st.integers(0, 99))
def test_each_epoch_is_a_permutation(row_count, share, seed):
    batch_size = max(1, int(share**3 * row_count))
    loss = DatasetLoss(jnp.dot, np.arange(row_count), batch_size=batch_size, key=seed)
    for epoch in get_rows(loss, np.arange(3 * (row_count // batch_size))).reshape(3, -1):
        assert len(set(epoch)) == len(epoch) > row_count - batch_size
        assert set(epoch) <= set(range(row_count))


def test_permutations_are_uniform_fresh_and_reproducible():
    def make_loss(key):
        return DatasetLoss(jnp.dot, np.arange(11), batch_size=5, key=key)

    first, second = get_rows(make_loss(0), 2 * np.arange(20_000))[:, :2].T
    pair_counts = np.bincount(11 * first + second, minlength=121).reshape(11, 11)
    assert chisquare(pair_counts[~np.eye(11, dtype=bool)]).pvalue > 0.001
    keys = [7, jax.random.key(7), jax.random.PRNGKey(7), 8]
    batches = [tuple(make_loss(key).get_batch(3).tolist()) for key in keys]
    assert batches[0] == batches[1] == batches[2] != batches[3]


def test_steps_use_their_batches_and_keys_and_report_on_all_rows(data):
    def batch_loss(w, batch, key):
        return compute_squared_error(w * jax.random.bernoulli(key, 0.9, w.shape), batch)

    loss, w = DatasetLoss(batch_loss, data, batch_size=10, key=4), jnp.zeros(3)
    compute_gradient = jax.jit(jax.grad(batch_loss))
    for step in range(70):
        w -= 0.05 * compute_gradient(w, loss.get_batch(step), loss.get_key(step))
    solution = jll.solve(loss, np.zeros(3), 0.05, max_steps=70, record_every=35)
    for result in (solution, jll.descend(loss, np.zeros(3), 0.05, steps=70, record_every=35)):
        np.testing.assert_allclose(result.params, w, 1e-12)
        np.testing.assert_allclose(result.history.loss[::2], [loss(0 * w), loss(w)], 1e-12)
    assert solution.loss == pytest.approx(loss(w)) and loss.get_key(0) != loss.get_key(1)


def test_the_outcomes_of_minibatch_runs(data):
    loss, rates = DatasetLoss(compute_squared_error, data, batch_size=10), [1e-5, 0.1, 1e4]
    grid = jll.sweep(lambda rate: (loss, np.zeros(3), rate), {"rate": rates}, max_steps=600)
    assert grid.status.tolist() == [Status.MAX_STEPS, Status.MAX_STEPS, Status.DIVERGED]
    assert grid.trend.tolist() == [Trend.DECREASING, Trend.OSCILLATING, Trend.INCREASING]
    assert grid.steps[2] < 100 and "batch_size" in str(grid[1])
    alone = jll.descend(loss, np.zeros(3), 0.1, steps=600)
    np.testing.assert_allclose(grid.params[1], alone.params, 1e-9)


def test_a_stochastic_run_converges_but_never_cycles():
    loss = DatasetLoss(lambda x, y: jnp.mean((x - y) ** 2), np.full(4, 3.0), batch_size=2)
    grid = jll.sweep(lambda rate: (loss, 0.0, rate), {"rate": [0.1, 1.0]}, max_steps=500)
    assert grid.status.tolist() == [Status.CONVERGED, Status.MAX_STEPS]
    assert grid.params.tolist() == [pytest.approx(3, abs=1.5e-8), 0]


def test_the_automatic_rate_trains_on_minibatches(data):
    loss = DatasetLoss(compute_squared_error, data, batch_size=50)
    solution = jll.solve(loss, np.zeros(3), max_steps=40)
    assert solution.loss < 1.2 * loss(np.linalg.lstsq(*data)[0]) < solution.initial_loss / 3


def test_sharpness_on_a_million_rows_takes_bounded_memory(float32):
    def batch_loss(w, x):
        return jnp.mean(jnp.tanh(x @ w) ** 2)

    def measure_memory(row_count):
        run = jax.jit(lambda x, w: jll.sharpness(DatasetLoss(batch_loss, x), w))
        lowered = run.lower(jax.ShapeDtypeStruct((row_count, 4), "float32"), jnp.ones((4, 256)))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # One hidden layer on all rows would take 1 GB.
    assert measure_memory(10**6) < 50e6


def test_data_frames_and_lists_are_data():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [True, False]})
    loss = DatasetLoss(compute_squared_error, (frame, [1.0, 1.0]))
    assert loss(jnp.ones(2)) == 1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": np.ones((5, 2)), "y": np.ones(4)}, {}, r"\['x'\] has 5, data\['y'\] has 4"),
        (np.ones(5), {"batch_size": 6}, "batch_size is 6, and data has 5 rows"),
        (np.ones(5), {"batch_size": 0}, "batch_size must be from 1"),
        (np.ones(5), {"key": 0.5}, "key must be"),
        ((np.ones(2), np.array(["a", "b"])), {}, r"data\[1\] must be a real number"),
        ((), {}, "got none"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DatasetLoss(compute_squared_error, data, **options)
