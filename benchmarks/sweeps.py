"""`sweep`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlogloss as jll

from . import problems
from .timing import Job, Peer

TOL, MAX_STEPS = 1e-8, 2000


def make_axes(rows, columns):
    return {"p": np.linspace(0.01, 0.99, rows), "lr": np.geomspace(0.5, 60, columns)}


def build_one_variable(p, lr):
    return jll.LogLoss(p), 0.0, lr


def make_sweep(axes):
    return lambda: jll.sweep(build_one_variable, axes, tol=TOL, max_steps=MAX_STEPS).params


def solve_by_optimistix(p, lr):
    loss = optax.sigmoid_binary_cross_entropy
    return problems.minimize_by_optimistix(loss, jnp.zeros(()), p, lr, TOL, MAX_STEPS)


def run_by_hand(p, lr):
    def step(carry):
        x, _, steps = carry
        update = lr * (jax.nn.sigmoid(x) - p)
        return x - update, jnp.abs(update), steps + 1

    def is_running(carry):
        return (carry[1] > TOL) & (carry[2] < MAX_STEPS)

    return jax.lax.while_loop(is_running, step, (0.0, jnp.inf, 0))[0]


def build_regime_map(size):
    """The peers stop on a short step and see no cycles, so their results are not compared."""
    axes = make_axes(size, size)
    points = [jnp.ravel(x) for x in np.meshgrid(*axes.values(), indexing="ij")]
    library, hand = (jax.jit(jax.vmap(run)) for run in (solve_by_optimistix, run_by_hand))
    return (
        make_sweep(axes),
        Peer("Optimistix", lambda: library(*points), None),
        Peer("hand-written loop", lambda: hand(*points), None),
    )


def build_odd_size():
    # 684 x 1024 has the same number of points, to 0.02%.
    return make_sweep(make_axes(701, 999)), Peer(
        "itself, 684 x 1024", make_sweep(make_axes(684, 1024)), None
    )


def build_largest_grid():
    """On a CPU, the peers would take a quarter of an hour."""
    return (
        (make_sweep(make_axes(4096, 4096)),)
        if jax.default_backend() == "cpu"
        else build_regime_map(4096)
    )


def build_trainability_map(size):
    """The network of Sohl-Dickstein, arXiv:2402.06184, with one learning rate for each layer."""
    rng = np.random.default_rng(0)
    start = [jnp.asarray(rng.normal(size=shape)) for shape in [(16, 16), (16, 1)]]
    inputs, targets = (jnp.asarray(rng.normal(size=(272, n))) for n in (16, 1))
    axes = dict.fromkeys(("hidden", "output"), np.geomspace(1e-3, 1e6, size))

    def loss(params):
        return jnp.mean((jnp.tanh(2**0.5 * inputs @ params[0] / 4) @ params[1] / 16 - targets) ** 2)

    def run_sweep():
        grid = jll.sweep(
            lambda hidden, output: (loss, start, [hidden, output]), axes, max_steps=500
        )
        return grid.loss < grid.initial_loss

    @jax.jit
    @jax.vmap
    def run_vmap(*rates):
        def take_step(params, _):
            pairs = zip(params, rates, jax.grad(loss)(params), strict=True)
            return [x - rate * grad for x, rate, grad in pairs], None

        return loss(jax.lax.scan(take_step, start, length=500)[0]) < loss(start)

    points = [jnp.ravel(x) for x in np.meshgrid(*axes.values(), indexing="ij")]
    return run_sweep, Peer("plain vmap", lambda: run_vmap(*points).reshape(size, size), 0.01)


def build_digits_study(rate_count, make_optimizer, largest_rate):
    loss = problems.make_digits_loss()
    axes = {"lr": np.geomspace(1e-4, largest_rate, rate_count), "seed": np.arange(8)}

    def build_problem(lr, seed):
        return loss, problems.init_digits_network(seed), make_optimizer(lr)

    def run_sweep():
        grid = jll.sweep(build_problem, axes, max_steps=500, keep_params=False)
        return grid.loss[:4].ravel()

    @jax.jit
    @jax.vmap
    def run_vmap(lr, seed):
        return loss.batch_loss(problems.scan_optimizer(*build_problem(lr, seed), 500), loss.data)

    points = [jnp.ravel(x) for x in np.meshgrid(*axes.values(), indexing="ij")]
    # The lowest rates are not chaotic, and so can be compared.
    return run_sweep, Peer("plain vmap", lambda: run_vmap(*points)[:32], 0.01)


def build_larger_digits_study():
    return build_digits_study(320, optax.adam, 1)[:1]


def build_regression_rates(rows, columns):
    data, start = problems.make_regression(rows, columns), jnp.zeros(columns)
    loss = jll.LogisticRegressionLoss(*data, l2=0.01)
    rates = np.geomspace(0.05, 4, 256) / float(loss.curvature_bound)

    def problem(lr):
        return loss, start, lr

    def peer_loss(w, data):
        return problems.compute_optax_regression(*data, 0.01, w)

    @jax.jit
    def theirs(data, rates):
        def run(lr):
            return problems.minimize_by_optimistix(peer_loss, start, data, lr, TOL, MAX_STEPS)

        return jax.vmap(run)(rates)

    # The lower rates converge, and so can be compared.
    return (
        lambda: jll.sweep(problem, {"lr": rates}, tol=TOL, max_steps=MAX_STEPS).params[:200],
        Peer("Optimistix", lambda: theirs(data, rates)[:200]),
    )


JOBS = [
    Job("`sweep`, trainability map 16 x 16", build_trainability_map, (16,), True),
    Job("`sweep`, trainability map 32 x 32", build_trainability_map, (32,), True),
    Job(
        "`sweep`, trainability map 128 x 128",
        build_trainability_map,
        (128,),
        True,
        needs_accelerator=True,
    ),
    Job("`sweep`, 256 Adam runs on digits", build_digits_study, (32, optax.adam, 1)),
    Job("`sweep`, 2,560 Adam runs on digits", build_larger_digits_study),
    Job(
        "`sweep`, 256 SGD runs on digits, many diverging", build_digits_study, (32, optax.sgd, 1e20)
    ),
    Job("`sweep`, 256 x 256", build_regime_map, (256,), True),
    Job("`sweep`, 1024 x 1024", build_regime_map, (1024,), True),
    Job("`sweep`, 701 x 999", build_odd_size, (), True),
    Job("`sweep`, 4096 x 4096", build_largest_grid, (), True),
    Job("`sweep`, 256 rates, regression 569 x 30", build_regression_rates, (569, 30), True),
    Job("`sweep`, 256 rates, regression 5,003 x 17", build_regression_rates, (5003, 17), True),
]
