"""The answers that need no run, the Lyapunov exponent, and the logit shift."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

import jaxlogloss as jll
from jaxlogloss import LogLoss

from .problems import make_optax_log_loss
from .timing import Job, Peer


def learning_rates(p):
    return jll.learning_rates(LogLoss(p))


def convergence(p):
    return jll.convergence(LogLoss(p), 4.0)


def predict_steps(p):
    return jll.predict_steps(LogLoss(p), 5.0, 0.5)


def lyapunov_exponent(p):
    return jll.lyapunov_exponent(LogLoss(p), 0.0, 12.0, steps=200)


def eager(function):
    return (partial(function, 0.3),)


def vmapped(function):
    return (partial(jax.jit(jax.vmap(function)), jnp.linspace(0.01, 0.99, 100_003)),)


def build_fourth_derivatives():
    xs, nested = jnp.linspace(-9, 9, 10**6), make_optax_log_loss(0.3)
    for _ in range(4):
        nested = jax.grad(nested)
    ours, theirs = (jax.jit(jax.vmap(f)) for f in (jll.derivative(LogLoss(0.3), 4), nested))
    return partial(ours, xs), Peer("nested `grad` of Optax", partial(theirs, xs))


def logit_shift(size, count):
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(-1, 2, size), rng.uniform(0.02, 0.9, count)
    groups = rng.permutation(size) % count

    def solve_group(scores, rate):
        ends = logit(rate) - scores.max() - 1, logit(rate) - scores.min() + 1
        return brentq(lambda shift: expit(scores + shift).mean() - rate, *ends)

    def loop():
        parts = np.split(logits[np.argsort(groups)], np.cumsum(np.bincount(groups))[:-1])
        return np.array(list(map(solve_group, parts, targets)))

    return lambda: jll.logit_shift(logits, targets, groups=groups), Peer(
        "`brentq` loop", loop, 1e-9 if jax.enable_x64.value else 1e-4
    )


JOBS = [
    Job("`derivative`, order 4, vmap, 10^6", build_fourth_derivatives),
    *(
        Job(f"`{function.__name__}`, {how}", interface, (function,), True)
        for function in (learning_rates, convergence, predict_steps, lyapunov_exponent)
        for how, interface in [("eager", eager), ("vmap, 100,003", vmapped)]
    ),
    Job("`logit_shift`, 1,000 scores, 1 group", logit_shift, (1000, 1), True),
    Job("`logit_shift`, 10^6 scores, 3,000 groups", logit_shift, (10**6, 3000), True),
    Job("`logit_shift`, 10^6 scores, 3,000 groups, float32", logit_shift, (10**6, 3000)),
    Job("`logit_shift`, 10^6 scores, 100,000 groups", logit_shift, (10**6, 10**5), True),
    Job("`logit_shift`, 10^7 scores, 30,011 groups", logit_shift, (10**7, 30_011), True),
]
