"""Whole models as parameters."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlogloss as jll

pytestmark = pytest.mark.usefixtures("float32", "lenient")


def test_integer_arrays_and_keys_are_constants():
    key = jax.random.key(3)
    params = {"w": jnp.ones(3), "n": jnp.int32(2), "rows": jnp.array([0, 2]), "key": key, "b": 1}

    def loss(params):
        return jnp.sum(params["w"][params["rows"]] ** 2) * params["n"] + params["b"] ** 2

    result = jll.descend(loss, params, 0.125, steps=2, save_every=1)
    grid = jll.sweep(lambda rate: (loss, params, rate), {"rate": [0.125]}, max_steps=2)
    for final in (result.params, grid[0].params, jax.tree.map(lambda x: x[-1], result.path)):
        np.testing.assert_array_equal(final["w"], [0.25, 1, 0.25])
        assert final["n"] == 2 and final["n"].dtype == jnp.int32 and final["key"] == key
        assert final["b"] == 0.75**2


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    head: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embedding = eqx.nn.Embedding(4, 8, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(2, 8, dropout_p=0.1, key=keys[1])
        self.norm = eqx.nn.LayerNorm(8)
        self.head = eqx.nn.MLP(8, 4, 8, 1, key=keys[2])

    def __call__(self, tokens, key):
        x = jax.vmap(self.embedding)(tokens)
        x = jax.vmap(self.norm)(x + self.attention(x, x, x, key=key))
        return self.head(x[0])


def test_a_transformer_with_dropout_follows_a_plain_loop(rng):
    def batch_loss(model, tokens, key):
        logits = jax.vmap(model)(tokens, jax.random.split(key, len(tokens)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 0]).mean()

    loss = jll.DatasetLoss(batch_loss, rng.integers(4, size=(64, 5)), batch_size=16)
    start = Transformer(jax.random.key(0))
    axes = {"rate": [1e-5, 0.02]}
    grid = jll.sweep(lambda rate: (loss, start, optax.adamw(rate)), axes, max_steps=30)

    @eqx.filter_jit
    def take_step(model, state, batch, key):
        grads = eqx.filter_grad(batch_loss)(model, batch, key)
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    model, optimizer = start, optax.adamw(0.02)
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for step in range(30):
        model, state = take_step(model, state, loss.get_batch(step), loss.get_key(step))
    trained = grid[1].params
    assert isinstance(trained, Transformer) and trained.attention.dropout.p == 0.1
    chex.assert_trees_all_close(*(eqx.filter(x, eqx.is_array) for x in (trained, model)), atol=1e-3)
    assert grid.loss[1] < 0.1 < 1 < grid.loss[0]
