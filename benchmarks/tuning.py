"""`find_learning_rate`, beside a grid of 64 rates and the range test."""

import jax.numpy as jnp
import numpy as np
import optax

import jaxlogloss as jll

from . import problems
from .rate_problems import PROBLEMS, RateProblem, make_grid_search
from .timing import Job, Peer


def run_range_test(problem):
    """Smith's test: the rate rises during one run. Take a tenth of the rate at the lowest loss."""
    rates = jnp.geomspace(*problem.grid_range, problem.steps)
    optimizer = problem.optimizer_factory(lambda step: rates[step])
    run = jll.descend(*problem[:2], optimizer=optimizer, steps=problem.steps, record_every=1)
    return rates[np.nanargmin(run.history.loss[1:])] / 10


def print_quality_table():
    print(
        "| Problem | Best loss of the grid | Finder | Its share of the grid's steps | Range test |"
    )
    print("|---|--:|--:|--:|--:|")
    for name, make_problem in PROBLEMS.items():
        problem = make_problem()
        grid_loss = np.nanmin(make_grid_search(problem)())
        search = jll.find_learning_rate(*problem[:3], steps=problem.steps)
        probe_steps = 32 * max(1, problem.steps // 40)
        share = (search.runs.steps.sum() + probe_steps) / (64 * problem.steps)
        finder, range_test = (
            compute_final_loss(problem, x) / grid_loss
            for x in (search.best, run_range_test(problem))
        )
        print(
            f"| {name} | {grid_loss:.3g} | {finder:.2f}x | {share:.0%} | {range_test:.2f}x |",
            flush=True,
        )


def compute_final_loss(problem, rate):
    optimizer = problem.optimizer_factory(rate)
    return problem.loss(jll.descend(*problem[:2], optimizer=optimizer, steps=problem.steps).params)


def build_search():
    loss, params = problems.make_digits_loss(), problems.init_digits_network(0)
    problem = RateProblem(loss, params, optax.adam, 2000, (1e-5, 10))
    return (
        lambda: jll.find_learning_rate(*problem[:3], steps=problem.steps).best,
        Peer("64 rates by plain vmap", make_grid_search(problem), None),
        Peer("range test", lambda: run_range_test(problem), None),
    )


JOBS = [Job("`find_learning_rate`, Adam on digits, 2,000 steps", build_search)]
