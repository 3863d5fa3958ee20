"""`constant_rate` against `optax.sgd`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial
from problems import (
    compute_squared_error,
    init_network,
    train,
)

import jaxlogloss as jll


@given(rate=st.floats(1e-6, 1e3), seed=st.integers(0, 1000))
def test_constant_rate_equals_sgd(dtype, rate, seed):
    grads = init_network(np.random.default_rng(seed), 3, 4)
    actual, expected = (make(rate) for make in (jll.constant_rate, optax.sgd))
    chex.assert_trees_all_equal(
        actual.update(grads, actual.init(grads))[0], expected.update(grads, expected.init(grads))[0]
    )


def test_constant_rate_takes_the_step_of_descend(rng):
    loss = Partial(compute_squared_error, rng.normal(size=(8, 3)), rng.normal(size=(8, 1)))
    start, rates = init_network(rng, 3, 4), {"hidden": 0.1, "output": 0.02}
    chex.assert_trees_all_close(
        train(jll.constant_rate(rates), loss, start, 20)[0],
        jll.descend(loss, start, rates, steps=20).params,
        rtol=1e-12,
    )


def test_a_bfloat16_update_comes_from_the_unrounded_rate():
    grads = jnp.linspace(1, 2, 100, dtype=jnp.bfloat16)
    updates, _ = jll.constant_rate(np.float32(7.93)).update(grads, optax.EmptyState())
    expected = (np.float32(-7.93) * np.asarray(grads, np.float32)).astype(jnp.bfloat16)
    assert updates.dtype == jnp.bfloat16 and np.array_equal(updates, expected)
    assert not np.array_equal(updates, -jnp.bfloat16(7.93) * grads)


@pytest.mark.parametrize("jit", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_schedule_may_start_and_end_at_zero(lenient, jit):
    schedule, grads = optax.warmup_cosine_decay_schedule(0.0, 0.5, 2, 5), jnp.array([1.0, -2.0])
    optimizer = optax.inject_hyperparams(jll.constant_rate)(schedule)
    state, update = optimizer.init(grads), jit(optimizer.update)
    for step in range(7):
        updates, state = update(grads, state, grads)
        np.testing.assert_allclose(updates, -float(schedule(step)) * np.array([1, -2]), 1e-6)
    np.testing.assert_array_equal(updates, 0)


@pytest.mark.parametrize("grad", [1 + 2j, np.complex64(1 + 2j), 3])
def test_complex_and_integer_gradients_are_not_truncated(grad):
    updates, _ = jll.constant_rate(0.1).update(jnp.asarray(grad), optax.EmptyState())
    np.testing.assert_allclose(updates, -0.1 * grad, 1e-6)


@pytest.mark.parametrize("rate", [-0.1, np.nan, np.inf, 1e-60])
def test_a_rate_out_of_range_is_refused(float32, rate):
    with pytest.raises(ValueError, match="learning_rate"):
        jll.constant_rate(rate)
