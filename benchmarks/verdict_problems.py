"""Seeded families of problems that are hard to judge, each with an oracle that is not the library.

The property tests run a few hundred of each, and `python -m benchmarks --verdicts` runs many.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import linprog
from scipy.special import expit

import jaxlogloss as jll

SIZE = 4
MAX_STEPS = 400


class Family(NamedTuple):
    make_loss: Callable  # From one problem's data to its loss.
    data: tuple  # Arrays with one leading entry for each problem.
    reference: np.ndarray  # A point near which the runs start.
    measure_distance: Callable  # From the final iterates to their distances from a minimiser.


class Counts(NamedTuple):
    total: int
    converged: int
    false: int  # CONVERGED, with no minimiser within `tol` and a few ulps.
    missed: int  # Another status, within half of `tol` of a minimiser.


def measure_from(optimum):
    return lambda x: np.nan_to_num(abs(x - optimum), nan=np.inf, posinf=np.inf).max(axis=1)


def draw_rotations(rng, count):
    return np.linalg.qr(rng.normal(size=(count, SIZE, SIZE)))[0]


def make_quadratic(matrix, center):
    return lambda x: (x - center) @ matrix @ (x - center) / 2


def make_regression(features, labels, weights):
    return jll.LogisticRegressionLoss(features, labels, weights=weights)


def make_optax_regression(features, labels, weights):
    return lambda w: jnp.average(
        optax.sigmoid_binary_cross_entropy(features @ w, labels), weights=weights
    )


def fit_by_newton(features, labels):
    """Newton's method on orthonormalised columns, with residuals in extended precision."""
    q, r = np.linalg.qr(features.astype(float))
    wide = features.astype(np.longdouble)
    w = np.zeros(features.shape[::2], np.longdouble)
    for _ in range(25):
        p = expit(np.einsum("bnd,bd->bn", wide, w))
        gradient = np.einsum("bnd,bn->bd", wide, p - labels).astype(float)[..., None]
        hessian = np.einsum("bnd,bn,bne->bde", q, (p * (1 - p)).astype(float), q)
        w -= np.linalg.solve(r, np.linalg.solve(hessian, np.linalg.solve(r.mT, gradient)))[..., 0]
    return w.astype(float)


def draw_scaled_columns(rng, count, dtype):
    """An intercept, and columns with scales from 1e-6 to 1e8, some with a mean like a year's."""
    means = np.where(
        rng.random((count, 1, SIZE)) < 0.2, 10 ** rng.uniform(0, 3, (count, 1, SIZE)), 0
    )
    exponents = rng.uniform(-6, 8, (count, 1, SIZE)) * rng.choice([0.1, 0.4, 1], (count, 1, 1))
    features = (rng.normal(size=(count, 24, SIZE)) + means) * 10**exponents
    features[..., 0] = 1
    features, labels = features.astype(dtype), rng.uniform(0.05, 0.95, (count, 24)).astype(dtype)
    optimum = fit_by_newton(features, labels)
    data = features, labels, np.ones_like(labels)
    return Family(make_regression, data, optimum, measure_from(optimum))


def draw_groups(rng, count, dtype, group_weights, separation_share, make_loss):
    """Each group has one positive and one negative row. A separated group lacks one of them."""
    rates = rng.uniform(0.05, 0.95, (count, SIZE))
    is_separated = rng.random((count, SIZE)) < separation_share
    shares = np.where(is_separated, rates.round(), rates)
    weights = np.hstack([shares * group_weights, (1 - shares) * group_weights]).astype(dtype)
    # Half of the designs have an intercept, and code the other groups against the first.
    design = np.tile(np.eye(SIZE), (count, 1, 1))
    design[::2, :, 0] = 1
    design *= 10 ** (rng.uniform(-1, 6, (count, 1, 1)) * (rng.random((count, 1, 1)) < 0.3))
    design = design.astype(dtype).astype(float)
    with np.errstate(divide="ignore"):
        logits = np.log(weights[:, :SIZE], dtype=float) - np.log(weights[:, SIZE:], dtype=float)
    far_logits = np.where(
        is_separated, np.sign(logits) * 10 ** rng.uniform(0, 3, logits.shape), logits
    )
    reference = np.linalg.solve(design, far_logits[..., None])[..., 0]
    optimum = np.where(is_separated.any(axis=1, keepdims=True), np.inf, reference)
    labels = np.tile(np.repeat([1, 0], SIZE), (count, 1)).astype(dtype)
    data = np.hstack([design, design]).astype(dtype), labels, weights
    return Family(make_loss, data, reference, measure_from(optimum))


def draw_one_hot(rng, count, dtype):
    return draw_groups(rng, count, dtype, 1.0, 0.2, make_regression)


def draw_one_hot_by_optax(rng, count, dtype):
    return draw_groups(rng, count, dtype, 1.0, 0.2, make_optax_regression)


def draw_unequal_groups(rng, count, dtype):
    return draw_groups(
        rng, count, dtype, 10 ** rng.uniform(-7, 0, (count, SIZE)), 0, make_regression
    )


def draw_rank_deficient(rng, count, dtype):
    """Integer factors, so that rounding leaves the Hessian exactly singular."""
    factors = rng.integers(-4, 5, (count, SIZE - 1, SIZE)).astype(float)
    factors[::2, 0] = 0
    factors *= 2.0 ** (rng.integers(-6, 7, (count, 1, SIZE)) * (rng.random((count, 1, 1)) < 0.3))
    centers = rng.normal(size=(count, SIZE)).astype(dtype)

    def measure_distance(x):
        offsets = x - centers
        distances = abs(np.linalg.pinv(factors) @ factors @ offsets[..., None]).max(axis=(1, 2))
        # That minimiser is the nearest in the 2-norm. Another may be nearer in the largest entry.
        tol = np.finfo(dtype).eps ** 0.5
        for i in np.flatnonzero((distances > tol) & (distances < 4 * tol)):
            bounds = np.c_[np.r_[np.eye(SIZE), -np.eye(SIZE)], -np.ones(2 * SIZE)]
            equalities = np.c_[factors[i], np.zeros(SIZE - 1)], factors[i] @ offsets[i] / tol
            program = linprog(
                np.eye(SIZE + 1)[-1], bounds, np.zeros(2 * SIZE), *equalities, (None, None)
            )
            distances[i] = program.fun * tol
        return distances

    data = (factors.mT @ factors).astype(dtype), centers
    return Family(make_quadratic, data, centers, measure_distance)


def draw_saddles(rng, count, dtype):
    """The eigenvalue -2 behind one so large that the dtype only just resolves it."""
    largest = (0.25 / np.finfo(dtype).eps) ** rng.uniform(0, 1, count)
    spectra = np.c_[largest, 10 ** rng.uniform(0, 1, (count, SIZE - 2)), np.full(count, -2)]
    bases = draw_rotations(rng, count)
    bases[::2] = np.eye(SIZE)
    matrices = (bases * spectra[:, None]) @ bases.mT
    centers = rng.normal(size=(count, SIZE)).astype(dtype)
    data = ((matrices + matrices.mT) / 2).astype(dtype), centers
    return Family(make_quadratic, data, centers, lambda x: np.full(count, np.inf))


def draw_far_optima(rng, count, dtype):
    bases = draw_rotations(rng, count)
    matrices = (bases * 10 ** rng.uniform(-3, 0, (count, 1, SIZE))) @ bases.mT
    centers = (rng.normal(size=(count, SIZE)) * 10 ** rng.uniform(0, 7, (count, SIZE))).astype(
        dtype
    )
    data = ((matrices + matrices.mT) / 2).astype(dtype), centers

    def measure_distance(x):
        return (abs(x - centers) - 2 * np.finfo(dtype).eps * abs(centers)).max(axis=1)

    return Family(make_quadratic, data, centers, measure_distance)


FAMILIES = {
    "columns with scales from 1e-6 to 1e8": draw_scaled_columns,
    "one-hot designs, with and without separation": draw_one_hot,
    "the same, with Optax's loss": draw_one_hot_by_optax,
    "groups of very unequal weight": draw_unequal_groups,
    "rank-deficient Hessians": draw_rank_deficient,
    "saddles behind a large eigenvalue": draw_saddles,
    "optima far from the origin": draw_far_optima,
}


@jax.jit(static_argnums=0)
def solve_batch(make_loss, data, starts):
    return jax.vmap(lambda data, x: jll.solve(make_loss(*data), x, max_steps=MAX_STEPS))(
        data, starts
    )


def run_family(draw, seed, count, dtype):
    """Return the solutions, and their true distances from a minimiser in units of `tol`."""
    rng, tol = np.random.default_rng(seed), float(np.finfo(dtype).eps) ** 0.5
    family = draw(rng, count, dtype)
    # Starts at zero, at the reference, and from far inside `tol` to far outside it.
    scales = tol * 10 ** rng.uniform(-2, 4, (count, 1)) * (rng.random((count, 1)) < 0.9)
    starts = family.reference + scales * rng.normal(size=(count, SIZE))
    starts[rng.random(count) < 0.25] = 0
    solutions = jax.device_get(solve_batch(family.make_loss, family.data, starts.astype(dtype)))
    return solutions, family.measure_distance(solutions.params.astype(float)) / tol


def count_verdicts(solutions, distances):
    eps = float(np.finfo(solutions.params.dtype).eps)
    converged = solutions.status == jll.Status.CONVERGED
    ulps = 4 * eps**0.5 * np.maximum(1, abs(solutions.params).max(axis=1))
    is_false, is_missed = converged & ~(distances <= 1 + ulps), ~converged & (distances < 0.5)
    return Counts(len(converged), *(int(x.sum()) for x in (converged, is_false, is_missed)))
