"""The loss, `descend` and `solve`."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

import jaxlogloss as jll

from . import problems
from .problems import make_optax_log_loss, minimize_by_optimistix, scan_sgd
from .timing import Job, Peer


def build_loss_and_gradient(size, transform):
    logits, labels = jnp.linspace(-9, 9, size), jnp.linspace(0, 1, size)

    def call(elementwise):
        return partial(
            transform(jax.value_and_grad(lambda x, y: elementwise(x, y).mean())), logits, labels
        )

    return call(jll.log_loss), Peer("Optax", call(optax.sigmoid_binary_cross_entropy))


def eager(function):
    return function


def map_over_points(size, function):
    points = jnp.linspace(0.05, 0.95, size), jnp.linspace(-3, 3, size), jnp.linspace(0.1, 4, size)
    return partial(jax.jit(jax.vmap(function)), *points)


def build_many_descents(size):
    def run_by_hand(p, x, rate):
        def step(x, _):
            return x - rate * (jax.nn.sigmoid(x) - p), None

        return jax.lax.scan(step, x, length=200)[0]

    return (
        map_over_points(
            size, lambda p, x, rate: jll.descend(jll.LogLoss(p), x, rate, steps=200).params
        ),
        Peer(
            "Optax scan",
            map_over_points(size, lambda p, *run: scan_sgd(make_optax_log_loss(p), *run, 200)),
        ),
        Peer("hand-written gradient", map_over_points(size, run_by_hand)),
    )


def build_long_path(steps):
    theirs = jax.jit(lambda p: scan_sgd(make_optax_log_loss(p), 2.0, 0.01, steps, save=True))
    return (
        lambda: jll.descend(jll.LogLoss(0.3), 2.0, 0.01, steps=steps - 1, save_every=1).path,
        Peer("Optax scan", lambda: theirs(0.3)),
    )


def build_rate_gradients(size):
    ours = jax.grad(lambda p, x, rate: jll.descend(jll.LogLoss(p), x, rate, steps=200).params)
    theirs = jax.grad(lambda p, x, rate: scan_sgd(make_optax_log_loss(p), x, rate, 200))
    return map_over_points(size, ours), Peer("Optax scan", map_over_points(size, theirs))


def build_network_descent(widths, rows, steps):
    loss, params = problems.make_mlp(widths, rows)
    theirs = jax.jit(partial(scan_sgd, steps=steps))
    return (
        lambda: jll.descend(loss, params, 0.01, steps=steps).params,
        Peer("Optax scan", lambda: theirs(loss, params, 0.01)),
    )


def build_long_reverse_pass():
    def loss(x):
        return jnp.sum(jnp.logaddexp(x, -x))

    start = jnp.linspace(-9, 9, 10**4)
    gradient = jax.grad(lambda rate: loss(jll.descend(loss, start, rate, steps=10**4).params))
    return (partial(jax.jit(gradient), 1e-5),)


def build_one_solve():
    start, cross_entropy = jnp.zeros(()), optax.sigmoid_binary_cross_entropy
    p, rate = jnp.array(0.3), jnp.array(3.0)
    return (
        lambda: jll.solve(jll.LogLoss(0.3), 0.0, 3.0).params,
        Peer(
            "Optimistix", lambda: minimize_by_optimistix(cross_entropy, start, p, rate, 1e-8, 256)
        ),
    )


def build_many_solves(size, transform):
    def ours(p, x, rate):
        return jll.solve(jll.LogLoss(p), x, rate + 2, tol=1e-8).params

    def theirs(p, x, rate):
        return minimize_by_optimistix(
            optax.sigmoid_binary_cross_entropy, x, p, rate + 2, 1e-8, 10_000
        )

    return map_over_points(size, transform(ours)), Peer(
        "Optimistix", map_over_points(size, transform(theirs))
    )


def build_regression_steps(rows, columns, steps):
    """The rate is low enough for `solve` to use its whole budget."""
    data, start, rate = problems.make_regression(rows, columns), jnp.zeros(columns), 0.01
    loss = jll.LogisticRegressionLoss(*data, l2=0.01)

    @jax.jit
    def bare(loss, w):
        return jax.lax.scan(lambda w, _: (w - rate * jax.grad(loss)(w), None), w, length=steps)[0]

    theirs = jax.jit(
        lambda data, w: scan_sgd(
            partial(problems.compute_optax_regression, *data, 0.01), w, rate, steps
        )
    )
    return (
        lambda: jll.solve(loss, start, rate, max_steps=steps).params,
        Peer("bare scan", lambda: bare(loss, start)),
        Peer("Optax scan", lambda: theirs(data, start), agrees=0.01),
    )


def build_regression_fit(rows, columns):
    from sklearn.linear_model import LogisticRegression

    data, start = problems.make_regression(rows, columns), jnp.zeros(columns)
    model = LogisticRegression(fit_intercept=False, tol=1e-9, max_iter=1000)
    host = jax.device_get(data)
    return (
        lambda: jll.solve(jll.LogisticRegressionLoss(*data, l2=1 / rows), start).params,
        Peer("scikit-learn's L-BFGS", lambda: model.fit(*host).coef_[0]),
    )


def build_adam_descent():
    loss, params = problems.make_digits_loss(), problems.init_digits_network(0)
    optimizer = optax.adam(0.003)
    theirs = jax.jit(lambda params: problems.scan_optimizer(loss, params, optimizer, 500))
    return (
        lambda: jll.descend(loss, params, optimizer=optimizer, steps=500).params,
        Peer("Optax scan", lambda: theirs(params), agrees=0.02),
    )


def build_solve_beside_descend(leaf_count):
    loss, params = problems.make_mlp([8] * (leaf_count // 2 + 1), 32)
    return (
        lambda: jll.solve(loss, params, 0.001, max_steps=100).params,
        Peer("`descend`", lambda: jll.descend(loss, params, 0.001, steps=100).params),
    )


def build_converging_network(leaf_count):
    """With a penalty the run converges, so the first call compiles the minimum check too."""
    loss, params = problems.make_mlp([8] * (leaf_count // 2 + 1), 32)

    def penalize(params, loss):
        return loss(params) + optax.tree.norm(params, squared=True) / 2

    return (
        lambda: jll.solve(Partial(penalize, loss=loss), params, 0.3).params,
        Peer("Optimistix", lambda: minimize_by_optimistix(penalize, params, loss, 0.3, 1e-4, 500)),
    )


def build_network_solve(widths):
    loss, params = problems.make_mlp(widths, 32)
    theirs = jax.jit(partial(scan_sgd, steps=500))

    def evaluate(params, loss):
        return loss(params)

    return (
        lambda: jll.solve(loss, params, 0.001, max_steps=500).params,
        Peer("Optimistix", lambda: minimize_by_optimistix(evaluate, params, loss, 0.001, 0, 500)),
        Peer("Optax scan", lambda: theirs(loss, params, 0.001)),
    )


JOBS = [
    Job("`log_loss` and gradient, eager, 100", build_loss_and_gradient, (100, eager)),
    Job("`log_loss` and gradient, jit, 10^7", build_loss_and_gradient, (10**7, jax.jit)),
    Job("`descend`, vmap, 2^20 x 200 steps, float32", build_many_descents, (2**20,)),
    Job("`descend`, vmap, 2^20 x 200 steps, float64", build_many_descents, (2**20,), True),
    Job("`descend`, vmap, 700,001 x 200 steps", build_many_descents, (700_001,)),
    Job("`descend`, vmap, 10^7 x 200 steps", build_many_descents, (10**7,)),
    Job("`descend`, eager, path of 10^6, float32", build_long_path, (10**6,)),
    Job("`descend`, eager, path of 10^6, float64", build_long_path, (10**6,), True),
    Job("`descend`, eager, 200 leaves x 100 steps", build_network_descent, ([8] * 101, 32, 100)),
    Job("`descend`, Adam on digits, 500 minibatches", build_adam_descent),
    Job("`descend`, vmap of grad in the rate, 2^16 x 200 steps", build_rate_gradients, (2**16,)),
    Job("`descend`, grad, 10^4 parameters x 10^4 steps", build_long_reverse_pass),
    Job("`solve`, eager, about 20 steps", build_one_solve, (), True),
    Job("`solve`, vmap, 10,007 problems", build_many_solves, (10_007, eager), True),
    Job("`solve`, vmap of grad, 10,007 problems", build_many_solves, (10_007, jax.grad), True),
    Job("`solve`, regression 10^6 x 10, 300 steps", build_regression_steps, (10**6, 10, 300)),
    Job("`solve`, regression 10^3 x 10^4, 300 steps", build_regression_steps, (10**3, 10**4, 300)),
    Job("`solve`, automatic rate, regression 10^5 x 50", build_regression_fit, (10**5, 50), True),
    Job("`solve`, regression 569 x 30, 500 steps", build_regression_steps, (569, 30, 500), True),
    Job("`solve`, 60 leaves x 100 steps", build_solve_beside_descend, (60,)),
    *(
        Job(f"`solve`, {n} leaves x 500 steps", build_network_solve, ([8] * (n // 2 + 1),))
        for n in (90, 200)
    ),
    *(Job(f"`solve`, {n} leaves, converging", build_converging_network, (n,)) for n in (90, 200)),
]
