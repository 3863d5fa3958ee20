"""The Optax transformations, in a Python loop around a jitted step."""

from functools import partial

import jax
import optax

import jaxlogloss as jll

from . import problems
from .timing import Job, Peer

SMALL, LARGE, DEEP = ([16, 32, 4], 64), ([128, 512, 512, 10], 256), ([8] * 101, 32)


def build_loop(optimizer, model, steps, jit=True):
    loss, start = problems.make_mlp(*model)

    def step(loss, params, state):
        value, grads = jax.value_and_grad(loss)(params)
        extras = {"value": value, "grad": grads, "value_fn": loss}
        updates, state = optimizer.update(grads, state, params, **extras)
        return optax.apply_updates(params, updates), state

    step = partial(jax.jit(step) if jit else step, loss)
    # Starting from the second state keeps one-off set-up out of the time for each step.
    second_carry = step(start, optimizer.init(start))

    def run():
        params, state = second_carry
        for _ in range(steps):
            params, state = step(params, state)
        return params

    return run


def build_scanned_tracking_job(model, steps):
    loss, start = problems.make_mlp(*model)

    def build_scan(optimizer):
        def step(carry, _):
            params, state = carry
            updates, state = optimizer.update(jax.grad(loss)(params), state, params, value_fn=loss)
            return (optax.apply_updates(params, updates), state), None

        run = jax.jit(lambda carry: jax.lax.scan(step, carry, length=steps)[0])
        return partial(run, (start, optimizer.init(start)))

    tracked = build_scan(optax.chain(jll.track_sharpness(), optax.sgd(0.1)))
    return tracked, Peer("untracked", build_scan(optax.sgd(0.1)), agrees=None)


def build_constant_rate_job(*job):
    return build_loop(jll.constant_rate(0.1), *job), Peer(
        "`optax.sgd`", build_loop(optax.sgd(0.1), *job)
    )


def build_curvature_rate_job(*job):
    backtracking = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20))
    return build_loop(jll.curvature_rate(), *job), Peer(
        "backtracking SGD", build_loop(backtracking, *job), agrees=None
    )


def build_tracking_job(*job):
    tracked = optax.chain(jll.track_sharpness(), optax.sgd(0.1))
    return build_loop(tracked, *job), Peer("untracked", build_loop(optax.sgd(0.1), *job))


def build_stability_job(*job):
    tracked = jll.track_stability(optax.adam(1e-3))
    untracked = build_loop(optax.adam(1e-3), *job)
    return build_loop(tracked, *job), Peer("untracked", untracked, agrees=None)


JOBS = [
    Job(
        "`constant_rate`, eager, 700 parameters, 20 steps",
        build_constant_rate_job,
        (SMALL, 20, False),
    ),
    Job("`constant_rate`, jit, 330,000 parameters, 50 steps", build_constant_rate_job, (LARGE, 50)),
    Job("`constant_rate`, jit, 200 leaves, 50 steps", build_constant_rate_job, (DEEP, 50)),
    Job(
        "`curvature_rate`, eager, 700 parameters, 5 steps",
        build_curvature_rate_job,
        (SMALL, 5, False),
    ),
    Job(
        "`curvature_rate`, jit, 330,000 parameters, 50 steps", build_curvature_rate_job, (LARGE, 50)
    ),
    Job("`curvature_rate`, jit, 200 leaves, 50 steps", build_curvature_rate_job, (DEEP, 50)),
    Job("`track_sharpness`, jit, 700 parameters, 300 steps", build_tracking_job, (SMALL, 300)),
    Job(
        "`track_sharpness`, scan, 700 parameters, 3,000 steps",
        build_scanned_tracking_job,
        (SMALL, 3000),
    ),
    Job("`track_sharpness`, jit, 330,000 parameters, 300 steps", build_tracking_job, (LARGE, 300)),
    Job("`track_sharpness`, jit, 200 leaves, 300 steps", build_tracking_job, (DEEP, 300)),
    Job("`track_stability`, jit, 330,000 parameters, 300 steps", build_stability_job, (LARGE, 300)),
]
