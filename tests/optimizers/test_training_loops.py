"""The transformations under Optax's wrappers, and in other libraries' loops."""

from operator import itemgetter

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from jax.tree_util import Partial
from problems import train

import jaxlogloss as jll

pytestmark = pytest.mark.usefixtures("lenient")

X = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5]) + 3
DESIGN = np.c_[X, np.ones(32)]
SHARPNESS = np.linalg.eigvalsh(2 * DESIGN.T @ DESIGN / 32)[-1]


def compute_error(predictions):
    return jnp.mean((predictions.ravel() - Y) ** 2)


def loss(params):
    return compute_error(X @ params["w"] + params["b"])


def make_params(dtype=float):
    return {"w": jnp.zeros(3, dtype), "b": jnp.zeros((), dtype)}


FACTORIES = {
    "constant_rate": lambda loss=None: jll.constant_rate(0.2),
    "curvature_rate": jll.curvature_rate,
    "track_sharpness": lambda loss=None: optax.chain(jll.track_sharpness(loss), optax.sgd(0.2)),
    "track_stability": lambda loss=None: jll.track_stability(optax.sgd(0.2), loss),
}
each_transformation = pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)


def assert_trained(value, state):
    assert value < 1e-6
    if (sharpness := optax.tree.get(state, "sharpness")) is not None:
        assert sharpness == pytest.approx(SHARPNESS, 0.01)
    if (ratio := optax.tree.get(state, "stability_ratio")) is not None:
        assert ratio == pytest.approx(0.1 * SHARPNESS, 0.01)


@pytest.mark.nnx
@each_transformation
def test_flax_nnx(float32, make):
    from flax import nnx

    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make(), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        graph, _ = nnx.split(model)
        grads = nnx.grad(lambda model: compute_error(model(X)))(model)
        optimizer.update(
            model, grads, value_fn=lambda params: compute_error(nnx.merge(graph, params)(X))
        )

    for _ in range(60):
        step(model, optimizer)
    assert_trained(compute_error(model(X)), nnx.as_pure(optimizer.opt_state))


@pytest.mark.nnx
def test_flax_nnx_with_batch_norm_and_dropout(float32):
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(3, 16, rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(16, 1, rngs=rngs),
    )
    transformation = optax.chain(jll.track_sharpness(), jll.curvature_rate())
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        graph, _, buffers = nnx.split(nnx.clone(model), nnx.Param, ...)

        def value_fn(params):
            return compute_error(nnx.merge(graph, params, buffers, copy=True)(X))

        value, grads = nnx.value_and_grad(lambda model: compute_error(model(X)))(model)
        optimizer.update(model, grads, value_fn=value_fn)
        return value, value_fn(nnx.state(model, nnx.Param))

    before, after = np.array([step(model, optimizer) for _ in range(100)]).T
    assert np.all(after < before) and after[-10:].mean() < 0.03 * before[0]
    assert model.layers[2].rngs.count[...] == 100


def train_equinox_model(model_loss, model, optimizer, step_count):
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(model_loss)(model)
        updates, state = optimizer.update(grads, state, model, value_fn=model_loss)
        return eqx.apply_updates(model, updates), state

    for _ in range(step_count):
        model, state = step(model, state)
    return model, state


def test_equinox_attention_with_python_floats():
    def model_loss(model):
        return compute_error(model(X, X, X))

    model = eqx.nn.MultiheadAttention(1, 3, output_size=1, vo_size=4, key=jax.random.key(0))
    optimizer = optax.chain(jll.track_stability(optax.adam(0.1)), jll.curvature_rate())
    initial_value = model_loss(model)
    model, state = train_equinox_model(model_loss, model, optimizer, step_count=30)
    assert model_loss(model) < initial_value / 2 and state[0].stability_ratio > 0


@each_transformation
def test_flax_train_state(make):
    state = TrainState.create(apply_fn=None, params=make_params(), tx=make(loss))
    step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))
    for _ in range(60):
        state = step(state)
    assert_trained(loss(state.params), state.opt_state)


@each_transformation
def test_equinox(make):
    def model_loss(model):
        return compute_error(jax.vmap(model)(X))

    # No hidden layer, but its activation function is a leaf that is not a parameter.
    model, optimizer = eqx.nn.MLP(3, 1, 1, 0, key=jax.random.key(0)), make()
    model, state = train_equinox_model(model_loss, model, optimizer, step_count=60)
    assert_trained(model_loss(model), state)


@each_transformation
def test_optimistix(make):
    solver = optx.OptaxMinimiser(make(loss), rtol=1e-8, atol=1e-8)
    solution = optx.minimise(lambda params, _: loss(params), solver, make_params())
    assert_trained(loss(solution.value), solution.state.opt_state)


@each_transformation
@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: optax.chain(optax.clip_by_global_norm(1.0), inner),
        lambda inner: optax.chain(optax.trace(0.3), inner),
        lambda inner: optax.chain(inner, optax.scale(0.5)),
        lambda inner: optax.MultiSteps(inner, 2),
        lambda inner: optax.apply_if_finite(inner, 3),
    ],
    ids=["clipped", "momentum", "scaled", "MultiSteps", "apply_if_finite"],
)
def test_wrappers(make, wrap):
    params, state, _ = train(wrap(make()), loss, make_params(), 200)
    assert_trained(loss(params), state)


def test_inject_hyperparams():
    schedule = optax.linear_schedule(0.3, 0.1, 20)
    injected = optax.inject_hyperparams(jll.constant_rate)(schedule)
    actual, expected = (
        train(optimizer, loss, make_params(), 20)[0]
        for optimizer in (injected, optax.sgd(schedule))
    )
    chex.assert_trees_all_close(actual, expected)

    searching = optax.inject_hyperparams(jll.curvature_rate, static_args="loss")(loss)
    tracking = optax.inject_hyperparams(jll.track_sharpness)(every=3)
    params, state, _ = train(optax.chain(tracking, searching), loss, make_params(), 60)
    assert_trained(loss(params), state)

    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(jll.curvature_rate)(jll.LogLoss(0.3)).init(0.0)
    with pytest.raises(TypeError, match="inject_hyperparams"):
        jll.constant_rate(schedule)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: optax.masked(inner, {"w": True, "b": False}),
        lambda inner: optax.partition({0: inner, 1: optax.sgd(0.1)}, {"w": 0, "b": 1}),
    ],
    ids=["masked", "partition"],
)
def test_wrappers_that_hide_parameters(wrap):
    actual, expected = (
        train(wrap(f(0.2)), loss, make_params(), 5)[0] for f in (jll.constant_rate, optax.sgd)
    )
    chex.assert_trees_all_close(actual, expected)
    for make in (jll.curvature_rate, jll.track_sharpness):
        with pytest.raises(ValueError, match=r"optax\.masked or optax\.partition"):
            train(wrap(make()), loss, make_params(), 1)


def test_freezing_works_as_that_error_suggests():
    optimizer = optax.chain(optax.freeze({"w": False, "b": True}), jll.curvature_rate())
    params = train(optimizer, loss, make_params(), 40)[0]
    assert params["b"] == 0
    np.testing.assert_allclose(params["w"], np.linalg.lstsq(X, Y)[0], 1e-5)


@each_transformation
def test_a_skipped_nan_gradient_leaves_the_state_valid(make):
    optimizer = optax.apply_if_finite(make(loss), 3)
    nan_grads = optax.tree.full_like(make_params(), jnp.nan)
    _, state = optimizer.update(nan_grads, optimizer.init(make_params()), make_params())
    params, state, _ = train(optimizer, loss, make_params(), 60, state)
    assert_trained(loss(params), state)


@each_transformation
def test_bfloat16_parameters_keep_their_dtype(float32, make):
    params, optimizer = make_params(jnp.bfloat16), make(loss)
    updates, _ = optimizer.update(jax.grad(loss)(params), optimizer.init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)
    assert loss(train(optimizer, loss, params, 60)[0]) < 0.01


@each_transformation
def test_a_resumed_run_equals_an_uninterrupted_one(make):
    step = jax.jit(lambda params, state: train(make(), loss, params, 1, state)[:2])
    uninterrupted = resumed = template = make_params(), make().init(make_params())
    for _ in range(12):
        uninterrupted = step(*uninterrupted)
        resumed = serialization.from_bytes(template, serialization.to_bytes(step(*resumed)))
    chex.assert_trees_all_equal(uninterrupted, resumed)


def test_saved_states_keep_their_fields():
    """Checkpoints hold these names, so a change needs a migration."""
    assert jll.CurvatureRateState._fields == ("learning_rate", "value", "grad")
    fields = ("sharpness", "residual", "direction", "steps", "credit")
    assert jll.TrackSharpnessState._fields == fields


@each_transformation
def test_init_needs_no_values(make):
    optimizer, params = make(), make_params()
    state = optimizer.init(params)
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    chex.assert_trees_all_equal(optimizer.init(abstract), state)
    mapped = optax.tree_map_params(
        optimizer, lambda x: x.shape, state, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(mapped) == [len(x) for x in jax.tree.leaves(state) if x.ndim]


@each_transformation
def test_debug_nans_finds_none(make):
    optimizer, params = make(loss), make_params()
    with jax.debug_nans(True):
        optimizer.init(params)
        updates, _ = optimizer.update(
            jax.grad(loss)(params), jax.jit(optimizer.init)(params), params
        )
    assert loss(optax.apply_updates(params, updates)) < loss(params)


@each_transformation
def test_bfloat16_parameters_with_float32_gradients(float32, make):
    optimizer, params = optax.apply_if_finite(make(loss), 2), make_params(jnp.bfloat16)

    def step(_, carry):
        params, state = carry
        grads = jax.grad(loss)(optax.tree.cast(params, jnp.float32))
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    assert loss(jax.lax.fori_loop(0, 60, step, (params, optimizer.init(params)))[0]) < 0.01


@each_transformation
def test_line_search_arguments_under_vmap_and_scan(make):
    def fit(offset):
        value_fn = Partial(lambda offset, params: loss(params) + offset, offset)

        def step(carry, _):
            params, state = carry
            value, grad = jax.value_and_grad(value_fn)(params)
            extras = {"value": value, "grad": grad, "value_fn": value_fn}
            updates, state = make().update(grad, state, params, **extras)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (make_params(), make().init(make_params())), length=60)[0]

    results = jax.vmap(fit)(jnp.array([0.0, 5.0]))
    for index in range(2):
        params, state = jax.tree.map(itemgetter(index), results)
        assert_trained(loss(params), state)


@each_transformation
def test_descend_takes_it_as_an_optimizer(make):
    params = jll.descend(loss, make_params(), optimizer=make(), steps=60).params
    assert loss(params) < 1e-6
