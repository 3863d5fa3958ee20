"""Any Optax optimizer under every driver, against a plain Optax loop."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from problems import compute_squared_error, evaluate_diagonal_quadratic, init_network

import jaxlogloss as jll
from jaxlogloss import LogLoss, Status

pytestmark = pytest.mark.usefixtures("lenient")

OPTIMIZERS = {
    "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
    "chain": lambda rate: optax.chain(
        optax.clip_by_global_norm(0.5),
        optax.adamw(optax.warmup_cosine_decay_schedule(0.0, 1.0, 3, 20)),
        optax.scale(rate),
    ),
    "lbfgs": lambda rate: optax.lbfgs(memory_size=3),
    "curvature_rate": lambda rate: jll.curvature_rate(),
}


def run_plain_loop(loss, params, optimizer, steps):
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def take_step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(
            grads, state, params, value=value, grad=grads, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    state, path = optimizer.init(params), [params]
    for _ in range(steps):
        params, state = take_step(params, state)
        path.append(params)
    return path


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_iterates_equal_those_of_a_plain_loop(rng, name):
    loss = Partial(compute_squared_error, rng.normal(size=(20, 3)), rng.normal(size=(20, 1)))
    start, make = init_network(rng, 3, 4), OPTIMIZERS[name]
    expected = run_plain_loop(loss, start, make(0.05), 12)[-1]
    grid = jll.sweep(lambda rate: (loss, start, make(rate)), {"rate": [0.01, 0.05]}, max_steps=12)
    descent = jll.descend(loss, start, optimizer=make(0.05), steps=12)
    solution = jll.solve(loss, start, optimizer=make(0.05), max_steps=12)
    for result in (descent, solution, grid[1]):
        chex.assert_trees_all_close(result.params, expected, rtol=1e-9)
    assert solution.steps == 12 and solution.loss == pytest.approx(loss(expected))


def test_optimizers_converge_to_within_tol():
    loss = Partial(evaluate_diagonal_quadratic, np.array([1.0, 30.0]))
    for optimizer in (optax.sgd(0.02, momentum=0.9), optax.lbfgs(), optax.adam(0.05)):
        solution = jll.solve(loss, [1.0, 1.0], optimizer=optimizer, tol=1e-6)
        assert solution.status == Status.CONVERGED and abs(solution.params).max() <= 1e-6


@pytest.mark.parametrize("start", [3.0, [3.0, 1.0]])
def test_a_warm_up_at_rate_zero_is_not_stalled(start):
    schedule = optax.join_schedules([lambda _: 0.0, lambda _: 0.25], [200])
    solution = jll.solve(lambda x: jnp.sum(x * x), start, optimizer=optax.sgd(schedule))
    assert solution.status == Status.CONVERGED and solution.steps > 200


def test_a_repeated_parameter_proves_nothing_with_momentum():
    # The iterates are 1, -1, -1, 0, ...: one step has length zero, while the momentum changes.
    def loss(x):
        return x * x / 2

    optimizer = optax.sgd(1.5, momentum=0.5)
    path = run_plain_loop(loss, jnp.array(1.0), optimizer, 2)
    assert path[1] == path[2] != 0
    assert jll.solve(loss, 1.0, optimizer=optimizer).status == Status.CONVERGED


def test_a_cycle_with_momentum_has_its_true_period():
    loss, optimizer = LogLoss(0.3), optax.sgd(13.0, momentum=0.2)
    solution = jll.solve(loss, 0.0, optimizer=optimizer)
    last = np.array(run_plain_loop(loss, jnp.array(0.0), optimizer, 500)[-3:])
    assert abs(last[2] - last[0]) < 1e-12 < 0.1 < abs(last[1] - last[0])
    assert (solution.status, solution.period) == (Status.CYCLE, 2)
    assert abs(last - float(solution.params)).min() < 1e-7


def test_a_schedule_may_still_leave_a_cycle():
    schedule = optax.piecewise_constant_schedule(10.0, {1000: 0.4})
    solution = jll.solve(LogLoss(0.3), 0.0, optimizer=optax.sgd(schedule))
    assert solution.status == Status.CONVERGED and solution.steps > 1000


def test_adam_on_a_saddle_is_stalled():
    solution = jll.solve(lambda w: w[0] * w[1], [0.0, 0.0], optimizer=optax.adam(0.1))
    assert (solution.status, solution.steps) == (Status.STALLED, 0)


def test_the_lyapunov_exponent_of_momentum_is_its_spectral_radius():
    loss = Partial(evaluate_diagonal_quadratic, np.array([1.0, 20.0]))
    exponent = jll.lyapunov_exponent(loss, [1.0, 1.0], optimizer=optax.sgd(0.05, 0.5), steps=400)
    assert exponent == pytest.approx(np.log(abs(np.roots([1, 0.05 - 1.5, 0.5])).max()))


def test_descend_is_differentiable_in_a_hyperparameter():
    def by_descend(decay):
        return jll.descend(jnp.cosh, 1.0, optimizer=optax.sgd(0.1, decay), steps=9).params

    def by_loop(decay):
        return run_plain_loop(jnp.cosh, jnp.array(1.0), optax.sgd(0.1, decay), 9)[-1]

    assert jax.grad(by_descend)(0.5) == pytest.approx(float(jax.grad(by_loop)(0.5)), 1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rate": 0.1, "optimizer": optax.sgd(0.1)}, "not both"),
        ({"learning_rate": optax.sgd(0.1)}, "pass optimizer="),
        ({"learning_rate": optax.constant_schedule(0.1)}, r"optax\.sgd\(schedule\)"),
        ({"optimizer": optax.adam}, "must be an Optax transformation"),
    ],
)
def test_a_rate_and_an_optimizer_are_not_confused(arguments, message):
    for run in (jll.descend, jll.lyapunov_exponent):
        with pytest.raises((TypeError, ValueError), match=message):
            run(jnp.cosh, 1.0, steps=1, **arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        jll.solve(jnp.cosh, 1.0, **arguments)
