"""Seeded models and data, and the peers' ways to descend."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
from jax.tree_util import Partial

import jaxlogloss as jll


def make_regression(rows, columns):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((rows, columns), np.float32)
    labels = features.sum(axis=1) / columns**0.5 + rng.logistic(size=rows) > 0
    return jnp.asarray(features, float), jnp.asarray(labels, float)


def compute_optax_regression(features, labels, l2, w):
    return optax.sigmoid_binary_cross_entropy(features @ w, labels).mean() + l2 / 2 * w @ w


def make_mlp(widths, rows):
    """A loss and its parameters, for a tanh network that learns a random linear map's signs."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, widths[0]))
    y = x @ rng.normal(size=(widths[0], widths[-1])) > 0
    return Partial(compute_mlp_loss, jnp.asarray(x), jnp.asarray(y, float)), init_mlp(widths)


def init_mlp(widths):
    rng = np.random.default_rng(1)
    return [
        (jnp.asarray(rng.normal(size=(inputs, outputs)) / inputs**0.5), jnp.zeros(outputs))
        for inputs, outputs in itertools.pairwise(widths)
    ]


def compute_mlp_loss(x, y, params):
    for weights, bias in params[:-1]:
        x = jnp.tanh(x @ weights + bias)
    weights, bias = params[-1]
    return optax.sigmoid_binary_cross_entropy(x @ weights + bias, y).mean()


def make_digits_loss():
    from sklearn.datasets import load_digits

    def batch_loss(params, batch):
        logits = predict_digits(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    images, labels = load_digits(return_X_y=True)
    return jll.DatasetLoss(batch_loss, (images / 16, labels), batch_size=64)


def init_digits_network(seed):
    keys = jax.random.split(jax.random.key(seed))
    hidden, output = jax.random.normal(keys[0], (64, 32)), jax.random.normal(keys[1], (32, 10))
    return [(hidden / 8, jnp.zeros(32)), (output / 32**0.5, jnp.zeros(10))]


def predict_digits(params, images):
    (hidden, hidden_bias), (output, output_bias) = params
    return jax.nn.relu(images @ hidden + hidden_bias) @ output + output_bias


def make_optax_log_loss(p):
    return Partial(lambda p, x: optax.sigmoid_binary_cross_entropy(x, p), p)


def scan_sgd(loss, params, rate, steps, save=False):
    optimizer = optax.sgd(rate)

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return (optax.apply_updates(params, updates), state), params if save else None

    (params, _), path = jax.lax.scan(step, (params, optimizer.init(params)), length=steps)
    return path if save else params


def scan_optimizer(loss, params, optimizer, steps):
    """The loop that a user would write. A `DatasetLoss` supplies its batches ahead of the loop."""

    def take_step(carry, batch):
        params, state = carry
        grads = (
            jax.grad(loss)(params)
            if batch is None
            else jax.grad(loss.batch_loss)(params, jax.tree.map(lambda x: x[batch], loss.data))
        )
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    rows = None
    if getattr(loss, "batch_size", None):
        with jax.ensure_compile_time_eval():
            indices = jnp.arange(len(jax.tree.leaves(loss.data)[0]))
            sampler = jll.DatasetLoss(jnp.dot, indices, batch_size=loss.batch_size, key=loss.key)
            rows = jax.vmap(sampler.get_batch)(jnp.arange(steps))
    return jax.lax.scan(take_step, (params, optimizer.init(params)), rows, length=steps)[0][0]


def minimize_by_optimistix(function, start, data, rate, tol, max_steps):
    solver = optx.GradientDescent(rate, rtol=0, atol=tol)
    return optx.minimise(function, solver, start, data, max_steps=max_steps, throw=False).value
