"""Problems for the learning-rate finder, and the grid search that it is compared with."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets
from sklearn.preprocessing import scale

import jaxlogloss as jll

from . import problems

MOMENTUM = partial(optax.sgd, momentum=0.9)


class RateProblem(NamedTuple):
    loss: Callable
    params: Any
    optimizer_factory: Callable
    steps: int
    grid_range: tuple[float, float]  # Six decades that are known to hold the best rate.


def make_cancer_regression(optimizer_factory, steps):
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    loss = jll.LogisticRegressionLoss(scale(features), labels, l2=1e-3)
    return RateProblem(loss, np.zeros(30), optimizer_factory, steps, (1e-4, 1e2))


def make_least_squares(optimizer_factory, unit, batch_size=None):
    features, targets = datasets.load_diabetes(return_X_y=True)
    data = unit * scale(features), scale(targets)
    loss = jll.DatasetLoss(compute_squared_error, data, batch_size=batch_size)
    return RateProblem(loss, np.zeros(10), optimizer_factory, 100, (1e-5 / unit**2, 10 / unit**2))


def compute_squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def make_digits_network(optimizer_factory, batch_size):
    images, labels = datasets.load_digits(return_X_y=True)
    data = images[:400] / 16, np.eye(10)[labels[:400]]
    loss = jll.DatasetLoss(compute_network_loss, data, batch_size=batch_size)
    return RateProblem(loss, problems.init_mlp([64, 12, 10]), optimizer_factory, 100, (1e-4, 1e2))


def compute_network_loss(params, batch):
    return problems.compute_mlp_loss(*batch, params)


PROBLEMS = {
    "regression, SGD": partial(make_cancer_regression, optax.sgd, 50),
    "regression, momentum": partial(make_cancer_regression, MOMENTUM, 50),
    "least squares in large units, SGD": partial(make_least_squares, optax.sgd, 1e4),
    "least squares in small units, minibatch SGD": partial(make_least_squares, optax.sgd, 1e-4, 32),
    "network, Adam": partial(make_digits_network, optax.adam, None),
    "network, minibatch SGD": partial(make_digits_network, optax.sgd, 32),
    "network, minibatch momentum": partial(make_digits_network, MOMENTUM, 32),
    "network, minibatch Adam": partial(make_digits_network, optax.adam, 32),
}


def make_grid_search(problem):
    """A function that returns the final loss at 64 rates, by a plain vmap of an Optax loop."""

    def train(rate):
        optimizer = problem.optimizer_factory(rate)
        return problem.loss(problems.scan_optimizer(problem.loss, start, optimizer, problem.steps))

    start = jax.tree.map(jnp.asarray, problem.params)
    return partial(jax.jit(jax.vmap(train)), jnp.geomspace(*problem.grid_range, 64))
