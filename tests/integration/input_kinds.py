"""Every public function that takes a loss, on every kind of ordinary input.

Each kind is another spelling of one quadratic, whose Hessian is `diag(CURVATURES)` and whose
minimiser is 1. So each function has one right answer, known in closed form.
"""

import contextlib
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlogloss as jll

CURVATURES = np.array([1.0, 2.0, 3.0, 4.0], np.float32)
RATE = 0.25


class Case(NamedTuple):
    loss: Any
    make_params: Any  # From the four trained numbers.
    get_vector: Any = lambda params: params
    context: Any = contextlib.nullcontext
    sharding: Any = None


def evaluate_quadratic(w):
    return jnp.sum(CURVATURES * (w - 1) ** 2) / 2


@jax.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (square(x), x), lambda x, cotangent: (2 * x * cotangent,))


class Model(eqx.Module):
    weights: jax.Array
    activation: Any
    dropout: eqx.nn.Dropout
    order: jax.Array
    key: jax.Array


def make_module_case():
    def make_params(w):
        return Model(w, jnp.negative, eqx.nn.Dropout(0.0), jnp.arange(4), jax.random.key(0))

    def loss(model):
        return evaluate_quadratic(-model.activation(model.dropout(model.weights[model.order])))

    return Case(loss, make_params, lambda model: model.weights)


def make_reference_case():
    curvatures = jax.new_ref(jnp.asarray(CURVATURES))

    def loss(w):
        scratch = jax.new_ref(w - 1)
        scratch[...] *= w - 1
        return jnp.sum(curvatures[...] * scratch[...]) / 2

    return Case(loss, jnp.asarray)


def make_dataset_case():
    def batch_loss(w, rows):
        return jnp.mean(rows @ (w - 1) ** 2) * 2

    return Case(jll.DatasetLoss(batch_loss, np.diag(CURVATURES), chunk_size=3), jnp.asarray)


def make_sharded_case():
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    sharding = NamedSharding(mesh, P("rows"))
    curvatures = jax.device_put(CURVATURES, sharding)
    return Case(
        lambda w: jnp.sum(curvatures * (w - 1) ** 2) / 2,
        lambda w: jax.device_put(w, sharding),
        context=lambda: jax.set_mesh(mesh),
        sharding=sharding,
    )


KINDS = {
    "custom_vjp": lambda: Case(lambda w: jnp.sum(CURVATURES * square(w - 1)) / 2, jnp.asarray),
    "module": make_module_case,
    "references": make_reference_case,
    "data set": make_dataset_case,
    "sharded": make_sharded_case,
}


def get_result_vector(case, params):
    vector = case.get_vector(params)
    assert case.sharding is None or vector.sharding.is_equivalent_to(case.sharding, 1)
    return vector


def update_once(case, params, optimizer):
    grads = eqx.filter_grad(case.loss)(params)
    state = optimizer.init(eqx.filter(params, eqx.is_inexact_array))
    return optimizer.update(grads, state, params, value_fn=case.loss)


def track(name, optimizer):
    return lambda case, start, _: optax.tree.get(update_once(case, start, optimizer)[1], name)


def get_step_direction(case, start, _):
    step = get_result_vector(case, update_once(case, start, jll.curvature_rate())[0])
    return step / step.min()


def get_density_mean(case, start, _):
    density = jll.estimate_hessian_density(case.loss, start)
    return np.sum(np.asarray(density.eigenvalues) * np.asarray(density.weights))


# For each function: a call on the case, its start and its optimum, and the right answer.
FUNCTIONS = {
    "descend": (
        lambda case, x, _: get_result_vector(case, jll.descend(case.loss, x, RATE, steps=2).params),
        1 - (1 - RATE * CURVATURES) ** 2,
    ),
    "solve": (lambda case, x, _: get_result_vector(case, jll.solve(case.loss, x).params), 1),
    "solve in a cycle": (lambda case, x, _: jll.solve(case.loss, x, 0.5).period, 2),
    "sweep": (
        lambda case, x, _: (
            jll.sweep(lambda a: (case.loss, x, optax.sgd(a, 0.1)), {"a": [RATE, 9.0]}).status
        ),
        [jll.Status.CONVERGED, jll.Status.DIVERGED],
    ),
    "find_learning_rate": (
        lambda case, x, _: (
            0.4 < jll.find_learning_rate(case.loss, x, steps=4).largest_stable <= 0.55
        ),
        True,
    ),
    "lyapunov_exponent": (
        lambda case, x, _: jll.lyapunov_exponent(case.loss, x, RATE, steps=80),
        np.log(0.75),
    ),
    "sharpness": (lambda case, x, _: jll.sharpness(case.loss, x), 4),
    "curvature_range": (lambda case, x, _: jll.curvature_range(case.loss, x), [1, 4]),
    "compute_hessian_eigenpairs": (
        lambda case, x, _: jll.compute_hessian_eigenpairs(case.loss, x, count=2).eigenvalues,
        [4, 3],
    ),
    "estimate_hessian_trace": (
        lambda case, x, _: jll.estimate_hessian_trace(case.loss, x).trace,
        10,
    ),
    "estimate_hessian_density": (get_density_mean, 2.5),
    "learning_rates": (lambda case, _, x: jll.learning_rates(case.loss, x).optimal, 0.4),
    "convergence": (lambda case, _, x: jll.convergence(case.loss, RATE, x).rate, 0.75),
    "compute_stability_ratio": (
        lambda case, x, _: jll.compute_stability_ratio(case.loss, x, optax.sgd(RATE)),
        0.5,
    ),
    "curvature_rate": (get_step_direction, CURVATURES),
    "track_sharpness": (track("sharpness", jll.track_sharpness()), 4),
    "track_stability": (track("stability_ratio", jll.track_stability(optax.sgd(RATE))), 0.5),
}


def check_function(kind, name):
    case, (call, expected) = KINDS[kind](), FUNCTIONS[name]
    with case.context():
        result = call(case, case.make_params(jnp.zeros(4)), case.make_params(jnp.ones(4)))
    np.testing.assert_allclose(result, expected, 1e-3, err_msg=name)


def check_one_problem_for_each_shard():
    mesh = jax.make_mesh((jax.device_count(),), ("problems",))
    scales = np.linspace(0.5, 1, mesh.size, dtype=np.float32)

    def run(scale):
        def loss(w):
            return scale[0] * evaluate_quadratic(w)

        start = jnp.zeros(4)
        results = [
            jll.solve(loss, start, RATE).params.mean(),
            jll.descend(loss, start, RATE, steps=6, save_every=2, record_every=3).history.loss[0],
            jll.lyapunov_exponent(loss, start, RATE, steps=400),
            jll.sharpness(loss, start),
            jll.learning_rates(loss, jnp.ones(4)).limit,
            jll.compute_stability_ratio(loss, start, optax.sgd(RATE)),
            jll.compute_stability_ratio(loss, start, optax.sgd(RATE, momentum=0.25)),
            jll.descend(loss, start, optimizer=optax.adam(RATE), steps=1).params.mean(),
            jll.solve(loss, start).params.mean(),
        ]
        return jnp.stack(results)[None]

    sharded = jax.shard_map(run, mesh=mesh, in_specs=P("problems"), out_specs=P("problems"))
    results = jax.jit(sharded)(jax.device_put(scales, NamedSharding(mesh, P("problems"))))
    expected = [
        scales**0,
        5 * scales,
        np.log(1 - RATE * scales),
        4 * scales,
        0.5 / scales,
        scales / 2,
        scales / 2.5,
        RATE * scales**0,
        scales**0,
    ]
    np.testing.assert_allclose(np.transpose(results), expected, 1e-3)


def check_sweep_under_a_mesh():
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",))):
        grid = jll.sweep(lambda p: (jll.LogLoss(p), 0.0, 4.0), {"p": jnp.array([0.3, 0.5])})
    np.testing.assert_allclose(grid.params, [np.log(3 / 7), 0], atol=4e-4)


if __name__ == "__main__":  # The sharded cases need a process with several devices.
    for function_name in FUNCTIONS:
        check_function("sharded", function_name)
    check_one_problem_for_each_shard()
    check_sweep_under_a_mesh()
