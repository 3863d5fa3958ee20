import functools

import chex
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlogloss as jll
from jaxlogloss._core.dtypes import attach_rounding_errors


@functools.cache
def compute_exact_derivatives(x, p):
    """Orders 0 to 8 by numerical differentiation of the textbook formula, and f's slope scale."""
    with mpmath.workdps(30 + int(abs(x) / 2)):
        x, p = mpmath.mpf(x), mpmath.mpf(p)

        def loss(x):
            return p * mpmath.log1p(mpmath.exp(-x)) + (1 - p) * mpmath.log1p(mpmath.exp(x))

        slope_scale = (1 - p) / (1 + mpmath.exp(-x)) + p / (1 + mpmath.exp(x))
        return [*mpmath.diffs(loss, x, 8), slope_scale]


@pytest.mark.parametrize("order", range(9))
def test_derivatives_match_mpmath_within_32_eps(dtype, rng, order):
    max_logit = 80 if dtype is np.float32 else 600
    xs = np.r_[
        0,
        1e-9,
        max_logit,
        -max_logit,
        rng.uniform(-4, 4, 80),
        rng.uniform(-max_logit, max_logit, 20),
    ].astype(dtype)
    ps = rng.choice([0.3, 0.5, 1e-12, 0.999], xs.size).astype(dtype)
    actual = jax.jit(jax.vmap(lambda x, p: jll.derivative(jll.LogLoss(p), order)(x)))(xs, ps)
    assert actual.dtype == dtype
    for x, p, value in zip(xs.tolist(), ps.tolist(), actual.tolist(), strict=True):
        exact = compute_exact_derivatives(x, p)
        scale = exact[-1] if order == 1 else max(abs(exact[order]), exact[2])
        assert abs(value - exact[order]) <= 32 * float(np.finfo(dtype).eps) * scale, (x, p)


def test_reference_values():
    assert jll.derivative(jll.LogLoss(0.3), 2)(40) == pytest.approx(4.248354255291589e-18, 1e-14, 0)
    assert jll.derivative(jll.LogLoss(0.3), 1)(0) == pytest.approx(0.2, 1e-15)
    assert jll.derivative(jll.log_loss, 2)(np.float32(17), 0.3) == pytest.approx(
        4.1399374e-8, 1e-6, 0
    )


@pytest.mark.parametrize(("logit", "label"), [(np.inf, 1), (-np.inf, 0)])
def test_an_infinite_logit_that_matches_the_label_has_zero_loss(logit, label):
    assert jax.value_and_grad(jll.log_loss)(logit, label) == (0, 0)
    assert jll.log_loss(-logit, label) == np.inf


def test_a_target_near_one_keeps_its_complement_in_float32(float32):
    loss = jll.LogLoss(1 - 1e-9)
    assert loss.optimum == pytest.approx(20.723266, 1e-7)
    assert jll.solve(loss, 0.0).params == pytest.approx(20.723266, abs=4e-4)


def test_a_traced_target_uses_its_rounding_error(float32):
    def build_loss(p, rounding_error):
        with attach_rounding_errors([(p, rounding_error)]):
            return jll.LogLoss(p)

    exact = np.array([0.3, 1e-9, 1 - 1e-7, 1 - 1e-9, 1 - 1e-15, 1, 1 + 1e-9, 0, -1, np.nan])
    rounded = exact.astype(np.float32)
    loss = jax.jit(jax.vmap(build_loss))(rounded, (exact - rounded).astype(np.float32))
    valid = exact[:5]
    np.testing.assert_allclose(loss.complement[:5], 1 - valid, 2e-7)
    np.testing.assert_allclose(loss.optimum[:5], np.log(valid / (1 - valid)), 3e-7)
    assert all(np.isnan(field[5:]).all() for field in jax.tree.leaves(loss))


def test_a_float32_sweep_reaches_targets_near_one(float32):
    targets = np.array([0.3, 1 - 1e-7, 1 - 1e-9, 2])
    grid = jll.sweep(lambda p: (jll.LogLoss(p), 0.0, None), {"p": targets})
    assert grid.status.tolist() == [jll.Status.CONVERGED] * 3 + [jll.Status.INVALID]
    np.testing.assert_allclose(grid.params[:3], np.log(targets[:3] / (1 - targets[:3])), atol=4e-4)


@given(st.floats(-30, 30), st.floats(0, 1))
def test_agrees_with_optax_and_is_differentiable_in_the_label(x, label):
    expected = optax.sigmoid_binary_cross_entropy(jnp.array(x), jnp.array(label))
    assert jll.log_loss(x, label) == pytest.approx(float(expected), 1e-12, 1e-15)
    assert jax.grad(jll.log_loss, 1)(x, label) == pytest.approx(-x)
    assert jax.grad(jax.grad(jll.log_loss, 1))(x, label) == -1


@pytest.mark.parametrize("labels", [[0, 1], [False, True], np.array([0.0, 1.0])])
@pytest.mark.parametrize("logit_dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_keeps_the_dtype_of_the_logits(labels, logit_dtype):
    losses = jll.log_loss(jnp.array([2, 2], logit_dtype), labels)
    chex.assert_type(losses, logit_dtype)
    np.testing.assert_allclose(
        losses.astype(float), np.log1p(np.exp([2, -2])), jnp.finfo(logit_dtype).eps
    )


@pytest.mark.parametrize("optimum", [-100.0, 0.0, 100.0])
def test_from_logit_has_its_minimum_at_the_logit(optimum):
    for build in (jll.LogLoss.from_logit, jax.jit(jll.LogLoss.from_logit)):
        loss = build(optimum)
        assert loss.optimum == optimum
        assert abs(jax.grad(loss)(optimum) / jll.derivative(loss, 2)(optimum)) < 1e-14


def test_the_derivative_rules_apply_inside_a_scan():
    def sum_twice(x):
        return jax.lax.scan(lambda total, _: (total + jll.log_loss(x, 0.3), None), 0.0, length=2)[0]

    assert jll.derivative(sum_twice, 4)(0) == pytest.approx(-0.25)
