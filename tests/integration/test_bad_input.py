"""Every public function, with one argument at a time made awkward."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import train

import jaxlogloss as jll
from jaxlogloss import LogLoss, Status

FEATURES = np.array([[1.0, 2.0], [-1.0, 0.5], [0.5, -1.0]])


def regression(features=FEATURES, labels=(1, 0, 1), **options):
    return jll.LogisticRegressionLoss(features, labels, **options)


def converged(solution):
    """The result, or NaN if the status owns up to the bad input."""
    return jnp.where(
        solution.status == Status.INVALID.value, jnp.nan, jnp.nan_to_num(solution.loss)
    )


def finite(x):
    return abs(x) < np.inf


def positive(x):
    return 0 < x < np.inf


def non_negative(x):
    return 0 <= x < np.inf


def probability(x):
    return 0 < x < 1


def one_step(make, loss):
    return lambda x: optax.tree.get(train(make(x), loss, jnp.ones(()), 1)[1], "sharpness")


def safe_run(p):
    return LogLoss(p), 0.0, 4.0


def swept(**options):
    return converged(jll.sweep(safe_run, {"p": [0.3]}, **options))


LOSS = LogLoss.from_logit(-1.0)

# The function and argument, a call that takes the argument, and the values that are in range.
NUMBERS = {
    "LogLoss p": (lambda x: LogLoss(x)(0.0), probability),
    "from_logit optimum": (lambda x: LogLoss.from_logit(x)(0.0), lambda x: abs(x) < 87),
    "regression l2": (lambda x: regression(l2=x)([1, 1]), non_negative),
    "regression labels": (lambda x: regression(labels=[x, 0, 1])([1, 1]), lambda x: 0 <= x <= 1),
    "regression weights": (lambda x: regression(weights=[x, 1, 1])([1, 1]), non_negative),
    "regression offsets": (lambda x: regression(offsets=[x, 1, 1])([1, 1]), finite),
    "regression features": (lambda x: regression([[x], [1], [2]]).curvature_bound, finite),
    "sharpness params": (lambda x: jll.sharpness(LOSS, x), finite),
    "curvature_range params": (lambda x: jll.curvature_range(jnp.square, x)[0], finite),
    "learning_rates optimum": (lambda x: jll.learning_rates(LOSS, x).limit, lambda x: x == -1),
    "convergence learning_rate": (lambda x: jll.convergence(LOSS, x).rate, positive),
    "predict_steps params": (lambda x: jll.predict_steps(LOSS, x, 1.0), finite),
    "predict_steps learning_rate": (lambda x: jll.predict_steps(LOSS, 0.0, x), positive),
    "predict_steps tol": (lambda x: jll.predict_steps(LOSS, 0.0, 1.0, tol=x), non_negative),
    "descend params": (lambda x: jll.descend(LOSS, x, 1.0, steps=3).params, finite),
    "descend learning_rate": (lambda x: jll.descend(LOSS, 0.0, x, steps=3).params, positive),
    "solve params": (lambda x: converged(jll.solve(LOSS, x)), finite),
    "solve learning_rate": (lambda x: converged(jll.solve(LOSS, 0.0, x)), positive),
    "solve tol": (lambda x: converged(jll.solve(LOSS, 0.0, 1.0, tol=x)), non_negative),
    "sweep tol": (lambda x: swept(tol=x), non_negative),
    "lyapunov params": (lambda x: jll.lyapunov_exponent(LOSS, x, 1.0, steps=3), finite),
    "lyapunov learning_rate": (lambda x: jll.lyapunov_exponent(LOSS, 0.0, x, steps=3), positive),
    "logit_shift logits": (lambda x: jll.logit_shift([x, 1.0], 0.3), finite),
    "logit_shift target": (lambda x: jll.logit_shift([0.0, 1.0], x), probability),
    "logit_shift weights": (lambda x: jll.logit_shift([0, 1], 0.3, weights=[x, 1]), non_negative),
    "constant_rate learning_rate": (
        lambda x: jll.constant_rate(x).update(jnp.ones(()), ())[0],
        non_negative,
    ),
}
COUNTS = {
    "derivative order": lambda n: jll.derivative(LOSS, n)(0.0),
    "sharpness max_iterations": lambda n: jll.sharpness(LOSS, 0.0, max_iterations=n),
    "descend steps": lambda n: jll.descend(LOSS, 0.0, 1.0, steps=n).params,
    "descend save_every": lambda n: jll.descend(LOSS, 0.0, 1.0, steps=4, save_every=n).path,
    "solve max_steps": lambda n: converged(jll.solve(LOSS, 0.0, 1.0, max_steps=n)),
    "sweep max_steps": lambda n: swept(max_steps=n),
    "lyapunov steps": lambda n: jll.lyapunov_exponent(LOSS, 0.0, 1.0, steps=n),
    "lyapunov burn_in": lambda n: jll.lyapunov_exponent(LOSS, 0.0, 1.0, steps=2, burn_in=n),
    "track_sharpness every": one_step(lambda n: jll.track_sharpness(every=n), LOSS),
}
JITTED = {name: jax.jit(call) for name, (call, _) in NUMBERS.items()}

pytestmark = pytest.mark.usefixtures("float32", "lenient")


@pytest.mark.parametrize("name", NUMBERS)
@given(
    value=st.sampled_from([np.nan, np.inf, -np.inf, 0.0, -1.0, 1.0, 2.0**40, -(2.0**40)])
    | st.integers(-64, 64).map(lambda n: n / 16)
)
def test_a_value_is_used_or_refused_alike_eagerly_and_traced(name, value):
    call, in_range = NUMBERS[name]
    traced = JITTED[name](value)
    if in_range(value):
        assert not np.isnan(traced).any()
        np.testing.assert_allclose(call(value), traced, 1e-4, 1e-6)
    else:
        assert np.isnan(traced).all()
        with pytest.raises(ValueError, match=name.split()[1]):
            call(value)


@pytest.mark.parametrize("name", NUMBERS)
def test_any_real_type_will_do(name):
    call, in_range = NUMBERS[name]
    value = next(x for x in (1, -1, 0.5) if in_range(x))
    kinds = [np.float32, np.float64, np.array, jnp.array, np.float16, jnp.bfloat16]
    for kind in kinds + ([int, np.int8, jnp.int32] if value != 0.5 else []):
        found = np.asarray(call(kind(value)), float)
        if not name.startswith(("solve params", "predict_steps params")):  # Their tol differs.
            np.testing.assert_allclose(found, call(float(value)), 0.02)
        assert np.isfinite(found).all()


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize("value", ["0.5", 0.5j, object(), np.zeros(0)], ids=type)
def test_what_is_no_number_is_refused_by_name(name, value):
    if name.startswith(("LogLoss", "from_logit", "constant")) and isinstance(value, np.ndarray):
        value = [[0.5], []]  # An empty batch of these is fine, and a ragged one is not.
        if name.startswith("constant"):
            value = None
    with pytest.raises((TypeError, ValueError), match=name.split()[1]):
        NUMBERS[name][0](value)


@pytest.mark.parametrize(
    "name", [name for name in NUMBERS if name.endswith(("tol", "_rate", "l2"))]
)
def test_a_wrong_shape_is_refused_by_name(name):
    for call in (NUMBERS[name][0], JITTED[name]):
        with pytest.raises(ValueError, match=rf"{name.split()[1]}.*\(2, 1\)"):
            call(np.ones((2, 1)))


@pytest.mark.parametrize("name", COUNTS)
@given(value=st.sampled_from([-1, 2.5, np.nan, np.inf, 2**31, 10**30, True, "3", [1, 2], 1j]))
def test_a_bad_count_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=name.split()[1]):
        COUNTS[name](value)


@pytest.mark.parametrize("name", COUNTS)
def test_counts_as_people_write_them(name):
    for value in (2.0, np.int64(2), jnp.array(2)):
        np.testing.assert_array_equal(COUNTS[name](value), COUNTS[name](2))
    if name.endswith(("max_steps", " every")):
        traced = jax.jit(COUNTS[name])
        assert np.isnan(traced(-1)).all() and np.allclose(traced(2), COUNTS[name](2))
    else:
        with pytest.raises(TypeError, match="static"):
            jax.jit(COUNTS[name])(2)


TAKING_A_LOSS = {
    "sharpness": jll.sharpness,
    "learning_rates": jll.learning_rates,
    "convergence": lambda loss, x: jll.convergence(loss, 1.0, x),
    "descend": lambda loss, x: jll.descend(loss, x, 1.0, steps=1),
    "solve": jll.solve,
    "sweep": lambda loss, x: jll.sweep(lambda a: (loss, x, a), {"a": [1.0]}),
    "lyapunov_exponent": lambda loss, x: jll.lyapunov_exponent(loss, x, 1.0, steps=1),
    "curvature_rate": lambda loss, x: (t := jll.curvature_rate(loss)).update(x, t.init(x), x),
    "track_sharpness": lambda loss, x: (t := jll.track_sharpness(loss)).update(x, t.init(x), x),
}


@pytest.mark.parametrize("name", TAKING_A_LOSS)
@pytest.mark.parametrize(
    ("loss", "params", "message"),
    [
        (0.3, np.ones(2), "loss must be a function"),
        (jnp.square, np.ones(2), r"one number, got shape \(2,\)"),
        (lambda x: (x.sum(), x), np.ones(2), "one number, got a tuple"),
        (jnp.argmax, np.ones(2), "real float"),
        (jnp.sum, np.ones(0), "at least one number"),
        (jnp.sum, {}, "at least one number"),
    ],
)
def test_a_bad_loss_or_empty_parameters(name, loss, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TAKING_A_LOSS[name](loss, params)


@pytest.mark.parametrize("name", ["LogLoss p", "solve learning_rate", "descend params"])
def test_what_float32_cannot_hold_points_to_float64(name):
    with pytest.raises(ValueError, match="enable float64"):
        NUMBERS[name][0](1e-60 if name == "LogLoss p" else 1e60)


def test_a_path_that_cannot_fit_is_refused_at_once():
    with pytest.raises(ValueError, match="raise save_every"):
        jll.descend(jnp.sum, np.ones(10**5), 1.0, steps=10**9, save_every=1)


def test_one_nan_among_many_gradients_is_seen_at_once():
    solution = jll.solve(lambda x: jnp.sum(x**2) + jnp.sqrt(x[7] ** 2), np.eye(1, 10**4)[0], 0.1)
    assert (solution.status, solution.steps) == (Status.DIVERGED, 0)


def test_mixed_dtypes_are_kept():
    params = {"a": jnp.ones(2, jnp.bfloat16), "b": np.float32(1), "c": 1}

    def loss(params):
        return sum(jnp.sum(leaf.astype(jnp.float32) ** 2) for leaf in params.values())

    for result in (jll.solve(loss, params, 0.25), jll.descend(loss, params, 0.25, steps=9)):
        assert [x.dtype for x in result.params.values()] == [jnp.bfloat16, np.float32, np.float32]
        assert loss(result.params) < 0.1
