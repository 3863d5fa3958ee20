"""How the transformations obtain the loss."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import train

import jaxlogloss as jll


@pytest.mark.parametrize("make", [jll.curvature_rate, jll.track_sharpness])
def test_without_a_loss_the_error_shows_how_to_give_one(make):
    x = jnp.ones(2)
    with pytest.raises(ValueError, match=r"value_fn=loss.*\(loss\)"):
        make().update(x, make().init(x), x)
    with pytest.raises(ValueError, match="needs the parameters"):
        make(jnp.sum).update(x, make().init(x))


def test_an_eager_value_fn_sees_the_current_batch():
    optimizer, x = jll.curvature_rate(), jnp.array(0.0)
    state, batch = optimizer.init(x), {}

    def loss(x):
        return (x - batch["center"]) ** 2

    for batch["center"] in (1.0, -50.0, 50.0):
        updates, state = optimizer.update(jax.grad(loss)(x), state, x, value_fn=loss)
        assert loss(x + updates) < loss(x)
        x += updates


def measure_sharpness(x, loss=None, **extras):
    tracker = jll.track_sharpness(loss)
    return tracker.update(x, tracker.init(x), x, **extras)[1].sharpness


def test_var_keyword_arguments_reach_value_fn():
    def loss(x, **keywords):
        assert set(keywords) == {"center"}
        return (x - keywords.get("center", 0.0)) ** 2

    optimizer, x = jll.curvature_rate(), jnp.array(0.0)
    state = optimizer.init(x)
    for _ in range(4):
        value, grad = jax.value_and_grad(loss)(x, center=5.0)
        extras = {"value": value, "grad": grad, "value_fn": loss, "center": 5.0}
        updates, state = optimizer.update(grad, state, x, **extras)
        x += updates
    assert x == pytest.approx(5)


def test_value_fn_may_branch_on_a_python_float():
    def loss(x, scale, mode):
        return scale * x**2 if scale > 1 and mode == "train" else x**2

    for scale, expected in [(3.0, 6), (0.5, 2)]:
        actual = measure_sharpness(jnp.ones(()), loss, scale=scale, mode="train", unused=1)
        assert actual == pytest.approx(expected)


def test_a_bound_loss_reads_current_values_and_is_not_retained():
    def measure_closure(scale):
        data = jnp.full(100, scale)
        return measure_sharpness(jnp.ones(()), lambda x: data.mean() * x**2), weakref.ref(data)

    def loss(x):
        return scale * x**2

    for scale in (1.0, 5.0):
        sharpness, reference = measure_closure(scale)
        gc.collect()
        assert reference() is None
        assert sharpness == pytest.approx(2 * scale) == measure_sharpness(jnp.ones(()), loss)


def test_a_loss_with_a_custom_vjp():
    cosh = jax.custom_vjp(jnp.cosh)
    cosh.defvjp(lambda x: (jnp.cosh(x), x), lambda x, cotangent: (cotangent * jnp.sinh(x),))
    optimizer = optax.chain(jll.track_sharpness(), jll.curvature_rate())
    x, state, _ = train(optimizer, lambda x: jnp.sum(cosh(x - 1)), jnp.array([0.0, 3.0]), 30)
    np.testing.assert_allclose(x, 1, 1e-6)
    assert state[0].sharpness == pytest.approx(1, 0.02)
    sharpness = measure_sharpness(jnp.zeros(()), lambda x, scale: scale * cosh(x), scale=3.0)
    assert sharpness == pytest.approx(3)


def test_keys_and_integers_among_the_parameters_are_constants():
    def loss(params):
        return jnp.sum((params["w"][params["index"]] - jax.random.uniform(params["key"])) ** 2)

    params = {"w": jnp.zeros(2), "index": jnp.array([1]), "key": jax.random.key(0)}
    optimizer = optax.chain(jll.track_sharpness(loss), jll.curvature_rate(loss))
    state = optimizer.init(params)
    for _ in range(4):
        grad = jax.grad(loss, allow_int=True)(params)
        updates, state = optimizer.update(grad, state, params)
        params["w"] += updates["w"]
    np.testing.assert_allclose(params["w"], [0, jax.random.uniform(params["key"])])
    assert state[0].sharpness == pytest.approx(2)


def test_parameters_that_have_overflowed_give_nan_and_no_exception():
    assert np.isnan(measure_sharpness(jnp.array([1.0, jnp.nan]), lambda x: jnp.sum(x**4)))


def test_a_reduction_over_a_vmap_axis_is_refused():
    def loss(x, scale):
        return jax.lax.pmean(scale * x**2, "batch")

    measure = jax.vmap(lambda x, s: measure_sharpness(x, loss, scale=s), axis_name="batch")
    with pytest.raises(ValueError, match="mapped axes"):
        measure(jnp.ones(2), jnp.array([1.0, 3.0]))
