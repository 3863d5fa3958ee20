import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import evaluate_diagonal_quadratic
from scipy.special import expit

import jaxlogloss as jll


def test_the_articles_iterates():
    path = jll.descend(jll.LogLoss(0.3), 0, 4, steps=3, save_every=1).path
    np.testing.assert_allclose(path, [0, -0.8, -0.84010207548955023, -0.846155220109954], 1e-15)
    first = jll.descend(jll.LogLoss.from_logit(-100), 0, np.exp(100), steps=1)
    assert first.params == pytest.approx(-np.exp(100) / 2) and first.path is None


@settings(max_examples=15)
@given(st.integers(0, 300), st.none() | st.integers(1, 40))
def test_takes_exactly_the_steps_asked(steps, save_every):
    result = jll.descend(jnp.negative, 0, 1, steps=steps, save_every=save_every)
    assert result.params == steps
    if save_every:
        np.testing.assert_array_equal(result.path, np.arange(0, steps + 1, save_every))


def test_a_batch_matches_numpy(dtype, rng):
    ps, rates, x = (rng.uniform(0.1, top, 101).astype(dtype) for top in (0.9, 4, 3))
    run = jax.vmap(lambda p, x, rate: jll.descend(jll.LogLoss(p), x, rate, steps=11).params)
    ours = jax.jit(run)(ps, x, rates)
    for _ in range(11):
        x = x - rates * (expit(x) - ps)
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours, x, atol=30 * np.finfo(dtype).eps)


def test_per_layer_rates_and_mixed_dtypes():
    def loss(params):
        return sum(jnp.sum(leaf.astype(float) ** 2) for leaf in jax.tree.leaves(params)) / 2

    params = {"a": (np.ones(2, np.float32), 1), "b": jnp.ones((), jnp.bfloat16)}
    result = jll.descend(loss, params, {"a": 0.5, "b": 0.25}, steps=2).params
    expected = {"a": (np.full(2, 0.25, np.float32), np.array(0.25)), "b": jnp.bfloat16(0.5625)}
    chex.assert_trees_all_equal(result, expected, strict=True)


class Bowl(eqx.Module):
    center: jax.Array
    shape: object

    def __call__(self, x):
        return self.shape(x - self.center)


def test_new_values_never_recompile(dtype):
    traces = []

    def square(x):
        traces.append(x)
        return x**2

    for value in (1, 0.3, np.float64(0.7), jnp.array(0.9)):
        loss = Bowl(jnp.array(value, float), square)
        jll.descend(loss, value, value, steps=3)
        jll.solve(loss, value, value, tol=value / 1000, max_steps=int(100 * value))
    assert len(traces) == 2


def test_a_new_target_never_recompiles(dtype, monkeypatch):
    jax.clear_caches()
    traces, call = [], jll.LogLoss.__call__
    monkeypatch.setattr(jll.LogLoss, "__call__", lambda *args: traces.append(1) or call(*args))
    for loss in (jll.LogLoss(0.3), jll.LogLoss(jnp.array(0.6)), jll.LogLoss.from_logit(2)):
        assert jll.solve(loss, 0, 4).params == pytest.approx(loss.optimum, abs=1e-3)
    assert len(traces) == 1


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_reference_derivatives_in_the_rate(differentiate):
    loss = jll.LogLoss(0.3)
    short = differentiate(lambda rate: jll.descend(loss, 2, rate, steps=5).params)(1.0)
    long = differentiate(lambda rate: loss(jll.descend(loss, 3, rate, steps=100).params))(0.1)
    assert short == pytest.approx(-1.1802739249896525, 1e-13)
    assert long == pytest.approx(-0.830688, 1e-6)


def test_second_derivatives_match_a_plain_loop():
    def ours(v):
        return jll.descend(jll.LogLoss(v[0]), v[1], v[2], steps=19).params

    def plain(v):
        return jax.lax.fori_loop(0, 19, lambda _, x: x - v[2] * (jax.nn.sigmoid(x) - v[0]), v[1])

    points = jnp.array([[0.3, 0.0, 1.0], [0.8, -2.0, 0.4]])
    results = [jax.jit(jax.vmap(jax.hessian(f)))(points) for f in (ours, plain)]
    np.testing.assert_allclose(*results, 1e-10)


def test_memory_is_flat_forwards_and_grows_like_a_root_backwards():
    def scratch_bytes(transform, steps):
        def final(rate, curvatures):
            loss = jax.tree_util.Partial(evaluate_diagonal_quadratic, curvatures)
            return loss(jll.descend(loss, curvatures, rate, steps=steps).params)

        compiled = jax.jit(transform(final)).lower(0.1, jnp.ones(10_000)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(lambda f: f, 10**6) < 10 * 80_000
    assert scratch_bytes(jax.grad, 10**5) < 0.2e9
    assert scratch_bytes(jax.grad, 10**6) < 4 * scratch_bytes(jax.grad, 10**5)


@pytest.mark.parametrize(("rate", "expected"), [(4, np.log(0.16)), (10, -0.233802)])
def test_lyapunov_exponents(dtype, rate, expected):
    exponent = jll.lyapunov_exponent(jll.LogLoss(0.3), 0, rate, steps=100_000)
    assert exponent == pytest.approx(expected, abs=1e-5)


def test_lyapunov_exponent_of_chaos():
    # In float64 only: a float32 orbit soon repeats, and then averages over too few points.
    exponent = jll.lyapunov_exponent(jll.LogLoss(0.75), 0, 24, steps=100_000)
    assert exponent == pytest.approx(0.37, abs=0.01)


def test_lyapunov_exponent_of_a_pytree_is_the_largest():
    def loss(params):
        return params["a"] ** 2 / 2 + evaluate_diagonal_quadratic(
            jnp.array([2.0, 7.0]), params["b"]
        )

    exponent = jll.lyapunov_exponent(loss, {"a": 1, "b": [1, 1]}, 0.1, steps=500)
    assert exponent == pytest.approx(np.log(0.9))
    assert jll.lyapunov_exponent(jll.LogLoss(0.5), 0, 4, steps=10) == -np.inf
