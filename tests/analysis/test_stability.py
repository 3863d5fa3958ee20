"""`compute_stability_ratio` against published limits, dense matrices and experiments."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from problems import (
    compute_squared_error,
    draw_rotated_matrix,
    evaluate_diagonal_quadratic,
    evaluate_quadratic,
    init_network,
    train,
)

import jaxlogloss as jll

pytestmark = pytest.mark.usefixtures("lenient")  # Optax's optimizers need standard promotion.

LOSS = Partial(evaluate_diagonal_quadratic, np.array([0.3, 1.0, 0.02]))
START = np.array([1.0, -2.0, 0.5])
RATE = 0.01

# The largest stable rate * eigenvalue at momentum 0.9. Adam's is from arXiv:2207.14484.
LIMITS = {
    "SGD": (optax.sgd(RATE), 2),
    "RMSProp": (optax.rmsprop(RATE, 0.999), 2),
    "heavy ball": (optax.sgd(RATE, 0.9), 3.8),
    "RMSProp with momentum": (optax.rmsprop(RATE, 0.999, momentum=0.9), 3.8),
    "Nesterov": (optax.sgd(RATE, 0.9, nesterov=True), 3.8 / 2.8),
    "Adam": (optax.adam(RATE), 38),
    "NAdam": (optax.nadam(RATE), 38 / 2.8),
    "injected Adam": (optax.inject_hyperparams(optax.adam)(RATE), 38),
    "clipped": (optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(RATE)), 2),
    "tracked": (optax.chain(jll.track_sharpness(), jll.constant_rate(RATE)), 2),
}


def make_steady_state(optimizer):
    """A state whose second moment is 1, long after bias correction has ended."""
    values = {"nu": jnp.ones(3), "count": jnp.int32(10**6)}
    return jax.tree.map_with_path(
        lambda path, leaf: values.get(getattr(path[-1], "name", None), leaf),
        optimizer.init(jnp.asarray(START)),
    )


@pytest.mark.parametrize("name", LIMITS)
def test_published_limits(name):
    optimizer, limit = LIMITS[name]
    ratio = jll.compute_stability_ratio(LOSS, START, optimizer, make_steady_state(optimizer))
    assert ratio == pytest.approx(RATE / limit, 1e-3)


def test_decoupled_weight_decay_lowers_the_limit(dtype):
    optimizer = optax.adamw(RATE, weight_decay=0.1 / RATE)
    loss = Partial(evaluate_diagonal_quadratic, np.array([0.3, 36.1 / RATE, 2.0]))
    ratio = jll.compute_stability_ratio(loss, START, optimizer, make_steady_state(optimizer))
    assert ratio == pytest.approx(1, 1e-3) and ratio.dtype == dtype


LINEAR_OPTIMIZERS = {
    "SGD": optax.sgd,
    "heavy ball": partial(optax.sgd, momentum=0.9),
    "Nesterov": partial(optax.sgd, momentum=0.9, nesterov=True),
    "optimistic": optax.optimistic_gradient_descent,
    "coupled decay": lambda rate: optax.chain(optax.add_decayed_weights(0.5), optax.sgd(rate, 0.5)),
    "decoupled decay": lambda rate: optax.chain(
        optax.trace(0.9), optax.add_decayed_weights(0.5, (True, False)), optax.sgd(rate)
    ),
    "per-layer rates": lambda rate: jll.constant_rate((rate, 5 * rate)),
    "partition": lambda rate: optax.partition(
        {0: optax.sgd(rate, 0.9), 1: optax.sgd(rate / 3)}, (0, 1)
    ),
}


@pytest.mark.parametrize("name", LINEAR_OPTIMIZERS)
def test_runs_converge_below_1_and_diverge_above(rng, name):
    make_optimizer, start = LINEAR_OPTIMIZERS[name], (jnp.ones(2), jnp.ones(4))

    @jax.jit
    @jax.vmap
    def run_experiments(matrix):
        def loss(params):
            return evaluate_quadratic(matrix, 0, jnp.concatenate(params))

        def measure_distance(rate):
            params, *_ = train(make_optimizer(rate), loss, start, 3000)
            return jnp.linalg.norm(jnp.concatenate(params))

        # These ratios are in proportion to the rate.
        limit = 1 / jll.compute_stability_ratio(loss, start, make_optimizer(1.0))
        return jax.vmap(measure_distance)(limit * jnp.array([0.98, 1.02]))

    distances = run_experiments(
        np.stack([draw_rotated_matrix(rng, rng.uniform(0.3, 3, 6)) for _ in range(8)])
    )
    assert np.all(distances[:, 0] < 1e-6) and not np.any(distances[:, 1] < 1e6)


def test_adam_reaches_the_edge_of_stability_of_the_dense_preconditioned_hessian(rng):
    x = rng.normal(size=(20, 2))
    loss, optimizer = Partial(compute_squared_error, x, np.sin(3 * x[:, :1])), optax.adam(0.03)
    params, state, _ = train(optimizer, loss, init_network(rng, 2, 16), 5000)
    vector, unflatten = ravel_pytree(params)
    hessian = jax.jit(jax.hessian(lambda vector: loss(unflatten(vector))))(vector)
    second_moment = 0.999 * ravel_pytree(state[0].nu)[0] / (1 - 0.999**5001)
    scales = (np.sqrt(second_moment) + 1e-8) ** -0.5
    expected = np.linalg.eigvalsh(np.outer(scales, scales) * hessian)[-1] * 0.03 / 38
    ratio = jll.compute_stability_ratio(loss, params, optimizer, state)
    assert ratio == pytest.approx(expected, 1e-5) and 0.8 < ratio < 1.2


def test_a_schedule_is_read_at_the_step_count_of_the_state():
    optimizer = optax.sgd(optax.linear_schedule(0.0, 1.0, 10))

    def compute_ratio(count):
        state = optax.tree.set(optimizer.init(START), count=count)
        return jll.compute_stability_ratio(LOSS, START, optimizer, state)

    ratios = jax.vmap(compute_ratio)(jnp.array([0, 4, 20], jnp.int32))
    np.testing.assert_allclose(ratios, [0, 0.2, 0.5], 1e-6)
    assert jll.compute_stability_ratio(LOSS, START, optimizer) == pytest.approx(0.05, 1e-6)


def test_frozen_and_unused_parameters_do_not_count(dtype):
    def loss(params):
        return 50 * params["frozen"] ** 2 + params["trained"] ** 2

    params = {"frozen": 1.0, "trained": 1.0, "unused": 1.0}
    frozen = optax.freeze({"frozen": True, "trained": False, "unused": False})
    optimizer = optax.chain(optax.rmsprop(0.1, 0.5, 1e-8, eps_in_sqrt=False), frozen)
    # The gradient is 2, so the second moment is 2 after one update and 1 after the next decay.
    assert jll.compute_stability_ratio(loss, params, optimizer) == pytest.approx(0.1, 1e-5)


def test_a_whole_equinox_model_in_bfloat16(float32):
    model = eqx.nn.MLP(2, 1, 1, 0, dtype=jnp.bfloat16, key=jax.random.key(0))
    ratio = jll.compute_stability_ratio(
        lambda model: model(jnp.ones(2))[0] ** 2, model, optax.sgd(0.38, 0.9)
    )
    assert float(ratio) == pytest.approx(0.6, 0.01)


UNSUPPORTED = {
    "Lion": optax.lion(RATE),
    "sign": optax.sign_sgd(RATE),
    "LAMB": optax.lamb(RATE),
    "LARS": optax.lars(RATE),
    "Fromage": optax.fromage(RATE),
    "Adafactor": optax.adafactor(RATE),
    "centralized": optax.chain(optax.centralize(), optax.sgd(RATE)),
    "ascent": optax.scale_by_adam(),
    "Lion on one leaf": optax.partition({0: optax.lion(RATE), 1: optax.sgd(RATE)}, (0, 1)),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_update_is_refused_or_nan(float32, name):
    def compute_ratio(params):
        return jll.compute_stability_ratio(
            lambda x: jnp.sum(x[0] ** 2) + LOSS(x[1]), params, UNSUPPORTED[name]
        )

    params = jnp.arange(1.0, 5.0).reshape(2, 2), jnp.asarray(START)
    with pytest.raises(ValueError, match=r"state \(\w+.*has no stability ratio"):
        compute_ratio(params)
    assert np.isnan(jax.jit(compute_ratio)(params))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.MultiSteps(optax.sgd(RATE), 2), "differs from step to step"),
        (optax.lbfgs(), "line search"),
        (jll.curvature_rate(LOSS), "line search"),
        (0.1, "must be an Optax transformation"),
    ],
)
def test_an_optimizer_with_no_fixed_rule_is_refused(optimizer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jll.compute_stability_ratio(LOSS, START, optimizer)


def test_a_dataset_loss_and_a_sweep_metric(rng):
    features = rng.normal(size=(50, 3))
    loss = jll.DatasetLoss(lambda w, x: jnp.mean((x @ w) ** 2) / 2, features, batch_size=8)
    sharpness, rates = np.linalg.eigvalsh(features.T @ features / 50)[-1], np.array([0.1, 0.3])
    grid = jll.sweep(
        lambda rate: (loss, START, rate),
        {"rate": rates},
        max_steps=3,
        metrics=lambda w: jll.compute_stability_ratio(loss, w, optax.sgd(1.0, 0.9)),
    )
    np.testing.assert_allclose(grid.metrics, [sharpness / 3.8] * 2, 1e-9)
