"""`solve` on one variable."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxlogloss as jll
from jaxlogloss import LogLoss, Status


@pytest.mark.parametrize(
    ("loss", "rate", "start", "status"),
    [
        (lambda: LogLoss.from_logit(-100), np.exp(100), 0, Status.STALLED),
        (lambda: LogLoss(0.3), 4, 1e20, Status.STALLED),
        (lambda: LogLoss(0.3), 1e-9, 0, Status.MAX_STEPS),
        (lambda: LogLoss(1e-12), 4, -20, Status.MAX_STEPS),
        (lambda: LogLoss(0.5), 8, 1, Status.MAX_STEPS),
        (lambda: LogLoss(0.75), 24, 0, Status.MAX_STEPS),
        (lambda: jnp.cos, 0.1, 0, Status.STALLED),
        (lambda: jnp.cosh, 3, 1, Status.DIVERGED),
        (lambda: jnp.log, 1, -1, Status.DIVERGED),
        (lambda: jnp.exp, 1, 0, Status.MAX_STEPS),
        (lambda: jnp.exp, 1, -1000, Status.STALLED),
        (lambda: jnp.square, 1, 1, Status.CYCLE),
        (lambda: lambda x: x**3, 0.1, 1e-9, Status.MAX_STEPS),
        (lambda: lambda x: x**4, 0.1, 0, Status.CONVERGED),
        (lambda: lambda x: jnp.exp(1e9 * x), 1e-18, 0, Status.MAX_STEPS),
    ],
)
def test_verdict(loss, rate, start, status):
    solution = jll.solve(loss(), start, rate)
    assert solution.status == status
    assert str(solution).startswith(status.name)


@pytest.mark.parametrize(("rate", "period"), [(10, 2), (13.5, 4), (14.05, 8), (20, 3)])
def test_periods(dtype, rate, period):
    solution = jll.solve(LogLoss(0.3), 0, rate)
    assert (solution.status, solution.period) == (Status.CYCLE, period)


def test_a_cycle_is_reported_at_its_points():
    assert abs(jll.solve(LogLoss(0.5), 1, 10).params) == pytest.approx(1.7760294587196759, 1e-9)


def test_the_period_doubles_where_it_should():
    for doublings, rate in enumerate([9.52380952, 12.90601525, 13.93880550, 14.15938132]):
        below, above = (
            jll.solve(LogLoss(0.3), 0, rate + d, max_steps=10**6) for d in (-1e-3, 1e-3)
        )
        assert (max(below.period, 1), above.period) == (2**doublings, 2 * 2**doublings)


def test_finds_period_64():
    # Feigenbaum's ratio puts the doublings to 64 and 128 near 14.2170 and 14.2192.
    assert jll.solve(LogLoss(0.3), 0, 14.2185, max_steps=10**5).period == 64


@pytest.mark.parametrize(("depth", "steps"), [(5, 76), (10, 11_009)])
def test_steps_are_counted_exactly(depth, steps):
    def run(budget):
        return jll.solve(LogLoss.from_logit(-depth), 0, np.exp(depth), tol=1e-10, max_steps=budget)

    assert (run(10**5).status, run(10**5).steps) == (Status.CONVERGED, steps)
    assert run(steps).status == Status.CONVERGED
    assert (run(steps - 1).status, run(steps - 1).steps) == (Status.MAX_STEPS, steps - 1)


def test_a_flat_minimum_is_judged_by_distance_not_by_the_newton_step():
    solution = jll.solve(lambda x: x**4, 1.0, 0.1, tol=0.02)
    assert solution.status == Status.CONVERGED and 0.019 < abs(solution.params) <= 0.02


def test_jitter_in_the_last_bits_is_not_a_cycle(dtype):
    rates = np.linspace(8, 9.523, 500, dtype=dtype)
    solutions = jax.vmap(lambda rate: jll.solve(LogLoss(0.3), 0, rate, tol=0, max_steps=10**6))(
        rates
    )
    assert set(solutions.status.tolist()) == {Status.CONVERGED, Status.STALLED}


def draw_problems(rng, dtype, count):
    def either(*choices):
        return np.choose(rng.integers(len(choices), size=count), choices)

    def signed(low, high):
        return rng.choice([-1, 1], count) * 10 ** rng.uniform(low, high, count)

    reach = 60 if dtype is np.float32 else 500
    optimum = either(rng.normal(0, 2, count), signed(-6, 0), rng.uniform(-reach, reach, count))
    optimum = optimum.astype(dtype).astype(float)
    share = either(
        rng.uniform(0, 1, count), 1 + signed(-9, -1), abs(signed(-8, 3)), rng.uniform(1, 6, count)
    )
    limit = 2 / (expit(optimum) * expit(-optimum))
    rate = (share * limit).astype(dtype)
    start = either(np.zeros(count), optimum + signed(-9, 1), signed(0, 25))
    return optimum.astype(dtype), start.astype(dtype), rate, rate / limit


def test_no_false_verdict_on_random_problems(dtype, rng):
    optimum, start, rate, share = draw_problems(rng, dtype, 20_000)
    eps, budget = float(np.finfo(dtype).eps), 1500

    @jax.jit
    @jax.vmap
    def run(optimum, start, rate):
        loss = LogLoss.from_logit(optimum)
        solution = jll.solve(loss, start, rate, max_steps=budget)
        path = jll.descend(loss, start, rate, steps=budget, save_every=1).path
        onward = jll.descend(loss, solution.params, rate, steps=64, save_every=1).path
        return solution, jnp.min(jnp.abs(path - optimum)), onward

    solution, closest, onward = jax.tree.map(np.asarray, run(optimum, start, rate))
    converged, cycling = solution.status == Status.CONVERGED, solution.status == Status.CYCLE
    ulps = 4 * eps * np.maximum(1, abs(optimum))
    assert np.all((abs(solution.params - optimum) <= eps**0.5 + ulps)[converged])
    assert np.all(converged[(closest < 0.999 * eps**0.5 - ulps) & (share < 1)])
    assert np.all(share[cycling] > 1)
    assert min(np.bincount(solution.status)[[0, 1, 2, 4]]) > 500

    # A cycle closes after its period, and at no earlier step.
    for orbit, period in zip(onward[cycling], solution.period[cycling], strict=True):
        gaps = abs(orbit[1 : period + 1] - orbit[0])
        assert gaps[-1] <= 2 * eps**0.5 + 200 * eps * abs(orbit).max()
        assert gaps[:-1].min() > 16 * gaps[-1]


def test_float32_cycles_exist_in_float64(rng):
    ps, rates = rng.uniform(0.05, 0.95, 10_000), rng.uniform(8, 40, 10_000)
    run = jax.jit(jax.vmap(lambda p, x, rate: jll.solve(LogLoss(p), x, rate, max_steps=20_000)))
    ps, rates = ps.astype(np.float32), rates.astype(np.float32)
    narrow = run(ps, 0 * ps, rates)
    cycling = np.asarray(narrow.status) == Status.CYCLE
    wide = run(*(np.asarray(x, float)[cycling] for x in (ps, narrow.params, rates)))
    assert cycling.sum() > 4000
    np.testing.assert_array_equal(wide.period, narrow.period[cycling])


def test_the_automatic_rate_solves_every_random_problem(dtype, rng):
    optimum, start, _, _ = draw_problems(rng, dtype, 3000)
    run = jax.jit(jax.vmap(lambda optimum, start: jll.solve(LogLoss.from_logit(optimum), start)))
    solution, eps = run(optimum, start), np.finfo(dtype).eps
    assert np.all(solution.status == Status.CONVERGED.value)
    np.testing.assert_allclose(solution.params, optimum, 4 * eps, eps**0.5 + 4 * eps)


def test_the_automatic_rate_solves_the_articles_disaster():
    solution = jll.solve(LogLoss.from_logit(-100), 0)
    assert solution.status == Status.CONVERGED and solution.steps < 1000


def test_statuses_compare_under_jit():
    with jax.numpy_dtype_promotion("standard"):
        assert jax.jit(lambda p: jll.solve(LogLoss(p), 0, 4).status == Status.CONVERGED)(0.3)
