"""The functions of the Hessian's spectrum."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from matfree import decomp, stochtrace
from scipy.sparse.linalg import LinearOperator, eigsh

import jaxlogloss as jll

from . import problems
from .timing import Job, Peer

WIDTHS = {4: [64, 64, 64, 10], 5: [128, 256, 256, 10], 6: [256, 880, 880, 10]}
ROW_COUNT = 256


def multiply_hessian(loss, params, tangent):
    vector, restore = ravel_pytree(params)
    return jax.jvp(jax.grad(lambda x: loss(restore(x))), (vector,), (tangent,))[1]


def build_eigsh(loss, params):
    """Return `eigsh` on the jitted Hessian product, and its start vector."""
    vector, restore = ravel_pytree(params)

    @jax.jit
    def multiply(loss, vector, tangent):
        return jax.jvp(jax.grad(lambda x: loss(restore(x))), (vector,), (tangent,))[1]

    start = np.random.default_rng(0).normal(size=vector.size).astype(vector.dtype)
    operator = LinearOperator(
        (vector.size,) * 2, lambda v: np.array(multiply(loss, vector, v)), dtype=vector.dtype
    )
    return partial(eigsh, operator, v0=start), start


def build_sharpness(exponent, both_ends=False):
    """Each peer is given the accuracy that `sharpness` promises, and no more."""
    loss, params = problems.make_mlp(WIDTHS[exponent], ROW_COUNT)
    run_eigsh, start = build_eigsh(loss, params)
    accuracy = 1e-6 if start.dtype == np.float64 else 1e-3
    scipy = partial(run_eigsh, tol=accuracy, return_eigenvectors=False)
    if both_ends:
        peer = Peer("`eigsh`", lambda: tuple(np.sort(scipy(2, which="BE"))), agrees=2 * accuracy)
        return lambda: jll.curvature_range(loss, params), peer

    @jax.jit
    def iterate_power(loss, params, iteration_count):
        multiply = partial(multiply_hessian, loss, params)
        options = {"v0": start, "num_iters": iteration_count, "error_tolerance": 0}
        return optax.power_iteration(multiply, **options)[0]

    # Its own stopping rule is far stricter, so find the fewest iterations that are enough.
    expected, count = scipy(1, which="LA", tol=accuracy / 100)[0], 8
    while abs(iterate_power(loss, params, count) / expected - 1) > accuracy and count < 5000:
        count += count // 4
    return (
        lambda: jll.sharpness(loss, params),
        Peer("`eigsh`", lambda: scipy(1, which="LA")[0], agrees=2 * accuracy),
        Peer("power iteration", lambda: iterate_power(loss, params, count), agrees=2 * accuracy),
    )


def build_leaf_sharpness(exponent):
    loss, params = problems.make_mlp(WIDTHS[exponent], ROW_COUNT)
    leaves, structure = jax.tree.flatten(params)

    def compute_leaf_loss(index, loss, leaves, leaf):
        return loss(structure.unflatten([*leaves[:index], leaf, *leaves[index + 1 :]]))

    solvers = [
        build_eigsh(Partial(partial(compute_leaf_loss, index), loss, leaves), leaf)[0]
        for index, leaf in enumerate(leaves)
    ]
    options = {"which": "LA", "tol": 1e-3, "return_eigenvectors": False}
    return (
        lambda: jll.sharpness(loss, params, per_leaf=True),
        Peer("`eigsh` for each leaf", lambda: [solve(1, **options)[0] for solve in solvers]),
    )


def build_eigenpairs(exponent, count):
    loss, params = problems.make_mlp(WIDTHS[exponent], ROW_COUNT)
    run_eigsh, start = build_eigsh(loss, params)
    rtol = 5e-7 if start.dtype == np.float64 else 5e-4

    def compute_with_eigsh(tol):
        return run_eigsh(count, which="LA", tol=tol)[0][::-1]

    return (
        lambda: jll.compute_hessian_eigenpairs(loss, params, count=count).eigenvalues,
        Peer("`eigsh`, same tolerance", partial(compute_with_eigsh, rtol), agrees=2 * rtol),
        Peer("`eigsh`, its default", partial(compute_with_eigsh, 0), agrees=2 * rtol),
    )


def build_trace(exponent):
    """The same estimator with the same number of samples has the same error."""
    loss, params = problems.make_mlp(WIDTHS[exponent], ROW_COUNT)
    sampler = stochtrace.sampler_signs(ravel_pytree(params)[0], num=100)
    estimate = stochtrace.estimator_monte_carlo(stochtrace.monte_carlo_trace(), sampler)

    @jax.jit
    def estimate_with_matfree(loss, params, key):
        return estimate(partial(multiply_hessian, loss, params), key)

    key = jax.random.key(0)
    return (
        lambda: jll.estimate_hessian_trace(loss, params, key=key).trace,
        Peer("matfree", lambda: estimate_with_matfree(loss, params, key), agrees=0.2),
    )


def build_density(exponent):
    """Both take 64 steps from 8 sign vectors. Each returns the sum of the squared eigenvalues."""
    loss, params = problems.make_mlp(WIDTHS[exponent], ROW_COUNT)
    sample = stochtrace.sampler_signs(ravel_pytree(params)[0], num=8)
    tridiagonalize = decomp.tridiag_sym(64, reortho="none")

    @jax.jit
    def estimate_with_matfree(loss, params, key):
        def compute_moment(start):
            unit = start / jnp.linalg.norm(start)
            matrix = tridiagonalize(partial(multiply_hessian, loss, params), unit).J_small
            nodes, vectors = jnp.linalg.eigh(matrix)
            return vectors[0] ** 2 @ nodes**2

        return parameter_count * jax.lax.map(compute_moment, sample(key)).mean()

    def estimate():
        density = jll.estimate_hessian_density(loss, params, key=key)
        return parameter_count * density.weights @ density.eigenvalues**2

    key, parameter_count = jax.random.key(0), optax.tree.size(params)
    return estimate, Peer("matfree", lambda: estimate_with_matfree(loss, params, key), agrees=0.5)


def build_ten_million():
    x = jnp.linspace(0, 1, 10**7)

    def loss(x):
        return jnp.sum(jnp.cosh(x)) + 2 * x[0] ** 2

    return (lambda: jll.sharpness(loss, x),)


def build_small_batch():
    loss = jll.LogisticRegressionLoss(*problems.make_regression(200, 10))
    points = jnp.asarray(np.random.default_rng(0).normal(size=(1001, 10)))
    ours = jax.jit(jax.vmap(lambda w: jll.sharpness(loss, w)))
    dense = jax.jit(jax.vmap(lambda w: jnp.linalg.eigvalsh(jax.hessian(loss)(w))[-1]))
    return partial(ours, points), Peer("dense eigenvalues", partial(dense, points))


JOBS = [
    *(Job(f"`sharpness`, MLP of 10^{n}, float64", build_sharpness, (n,), True) for n in WIDTHS),
    Job("`sharpness`, MLP of 10^5, float32", build_sharpness, (5,)),
    Job("`sharpness`, 10^7 parameters (40 MB)", build_ten_million),
    Job("`sharpness`, vmap, 1,001 x 10 parameters", build_small_batch),
    Job("`sharpness` of each leaf, MLP of 10^5", build_leaf_sharpness, (5,)),
    Job("`curvature_range`, MLP of 10^5", build_sharpness, (5, True), True),
    *(Job(f"5 eigenpairs, MLP of 10^{n}, float32", build_eigenpairs, (n, 5)) for n in WIDTHS),
    *(
        Job(f"10 eigenpairs, MLP of 10^{n}, float64", build_eigenpairs, (n, 10), True)
        for n in WIDTHS
    ),
    *(Job(f"Hessian trace, MLP of 10^{n}", build_trace, (n,)) for n in (4, 5)),
    *(Job(f"Hessian density, MLP of 10^{n}", build_density, (n,)) for n in (4, 5)),
]
