"""How many evaluations each optimizer needs on full-batch problems. No time is measured.

An evaluation is one call of the loss, with or without its gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from sklearn import datasets
from sklearn.preprocessing import scale

import jaxlogloss as jll

from . import problems

MAX_STEPS = 20_000
RELATIVE_GAP = 1e-8  # The share of the first excess over the lowest loss that may remain.


def build_regression(features, labels):
    features = np.c_[scale(np.asarray(features, float)), np.ones(len(labels))]
    loss = jll.LogisticRegressionLoss(features, labels, l2=1e-3)
    start = lowest = jnp.zeros(features.shape[1])
    for _ in range(30):
        lowest -= jnp.linalg.solve(jax.hessian(loss)(lowest), jax.grad(loss)(lowest))
    return loss, start, loss(lowest) + RELATIVE_GAP * (loss(start) - loss(lowest))


def generate_tasks():
    """A star marks the data on which the rule was developed."""
    from statsmodels.api import datasets as surveys

    for name in ("breast_cancer", "wine", "iris"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield f"{name.replace('_', ' ')}*", build_regression(x, y == 1)
    for name, threshold in [("anes96", 4), ("fair", 0), ("modechoice", 0), ("randhie", 2)]:
        data = getattr(surveys, name).load_pandas()
        yield name, build_regression(data.exog, data.endog > threshold)
    x, y = datasets.load_digits(return_X_y=True)
    yield "digits, odd", build_regression(x, y % 2)
    loss = Partial(problems.compute_mlp_loss, x[:300] / 16, np.eye(10)[y[:300]])
    yield "digits, MLP", (loss, problems.init_mlp([64, 16, 10]), 1e-3)


def count_steps(optimizer, loss, start, target_loss, reuse=False):
    """The number of steps, or the budget. With `reuse` the gradient comes from the state."""

    def step(carry):
        params, state, _, steps = carry
        if reuse:
            value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        else:
            value, grad = jax.value_and_grad(loss)(params)
        extras = {"value": value, "grad": grad, "value_fn": loss}
        updates, state = optax.with_extra_args_support(optimizer).update(
            grad, state, params, **extras
        )
        return optax.apply_updates(params, updates), state, value, steps + 1

    first = (start, optimizer.init(start), jnp.inf, 0)
    *_, value, steps = jax.lax.while_loop(
        lambda c: (c[2] > target_loss) & (c[3] < MAX_STEPS), step, first
    )
    return jnp.where(value <= target_loss, steps, MAX_STEPS)


def count_evaluations(optimizer, loss, start, target_loss, reuse=False):
    calls = []

    def counting_loss(params):
        jax.debug.callback(lambda: calls.append(1))
        return loss(params)

    steps = int(count_steps(optimizer, counting_loss, start, target_loss, reuse))
    jax.effects_barrier()
    return len(calls) if steps < MAX_STEPS else MAX_STEPS


def count_best_constant_rate_steps(*task):
    run = jax.jit(lambda rate: count_steps(optax.sgd(rate), *task))
    return min(int(run(rate)) for rate in 2 ** np.arange(-1, 8, 0.25))


def count_all_optimizers(task):
    def count_plain_steps(optimizer):
        return int(count_steps(optimizer, *task))

    search = optax.scale_by_backtracking_linesearch(30, max_learning_rate=np.inf, store_grad=True)
    return {
        "`curvature_rate`": count_evaluations(jll.curvature_rate(), *task, reuse=True),
        "the same, gradient not reused": count_evaluations(jll.curvature_rate(), *task),
        "best constant rate": count_best_constant_rate_steps(*task),
        "`dog`": count_plain_steps(optax.contrib.dog()),
        "`dowg`": count_plain_steps(optax.contrib.dowg()),
        "`prodigy`": count_plain_steps(optax.contrib.prodigy()),
        "`dadapt_adamw`": count_plain_steps(optax.contrib.dadapt_adamw()),
        "`polyak_sgd`": count_plain_steps(optax.polyak_sgd()),
        "backtracking SGD": count_evaluations(
            optax.chain(optax.sgd(1.0), search), *task, reuse=True
        ),
        "L-BFGS": count_evaluations(optax.lbfgs(), *task, reuse=True),
    }


def main():
    jax.config.update("jax_enable_x64", True)
    table = {name: count_all_optimizers(task) for name, task in generate_tasks()}
    print("| Optimizer |", " | ".join(table), "| Geometric mean | Without * |")
    print("|---" + "|--:" * (len(table) + 2) + "|")
    for optimizer in next(iter(table.values())):
        row = {name: column[optimizer] for name, column in table.items()}
        held_out = [count for name, count in row.items() if "*" not in name]
        means = [round(np.exp(np.mean(np.log(x)))) for x in (list(row.values()), held_out)]
        print(f"| {optimizer} |", " | ".join(f"{x:,}" for x in [*row.values(), *means]), "|")
