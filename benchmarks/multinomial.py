"""Multinomial regression, against the same steps on Optax's cross-entropy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlogloss as jll

from .timing import Job, Peer


def build_descent(row_count, column_count, class_count):
    rng = np.random.default_rng(0)
    features = jnp.asarray(rng.normal(size=(row_count, column_count)))
    labels = jnp.asarray(rng.integers(class_count, size=row_count))
    start, rate, l2, steps = jnp.zeros((column_count, class_count)), 0.1, 0.01, 100
    loss = jll.MultinomialRegressionLoss(features, labels, l2=l2)

    @jax.jit
    def run_optax_loop(features, labels, start):
        def compute_loss(w):
            losses = optax.softmax_cross_entropy_with_integer_labels(features @ w, labels)
            return losses.mean() + l2 / 2 * jnp.sum(w**2)

        return jax.lax.fori_loop(0, steps, lambda _, w: w - rate * jax.grad(compute_loss)(w), start)

    peer = Peer("Optax's cross-entropy", lambda: run_optax_loop(features, labels, start))
    return lambda: jll.descend(loss, start, rate, steps=steps).params, peer


JOBS = [
    Job("`descend`, multinomial 1,797 x 64 x 10, 100 steps", build_descent, (1797, 64, 10)),
    Job("`descend`, multinomial 20,000 x 200 x 100, 100 steps", build_descent, (20_000, 200, 100)),
]
