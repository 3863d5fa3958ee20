import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.experimental.sparse import BCOO, BCSR
from jax.test_util import check_grads
from scipy.special import log_softmax
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression

import jaxlogloss as jll
from jaxlogloss import LogisticRegressionLoss, MultinomialRegressionLoss, Status

FEATURES = np.array([[1.0, 0], [1, 2], [1, -1], [0, 3]])
LABELS = np.array([1, 0, 0, 1])
PARAMS = {
    LogisticRegressionLoss: np.array([0.5, -1.0]),
    MultinomialRegressionLoss: np.array([[0.25, 0.75], [2.0, 1.0]]),  # The same logit differences.
}
ROW_LOSSES = np.logaddexp(0, (1 - 2 * LABELS) * (FEATURES @ [0.5, -1.0]))
for_both_losses = pytest.mark.parametrize("loss_type", PARAMS, ids=["binary", "multinomial"])


@jax.jit
def compute_derivatives(logits, label):
    """Orders 0 to 3 of one row's loss in its logits."""
    loss = MultinomialRegressionLoss([[1.0]], label[None])
    functions = [lambda logits: loss(logits[None])]
    for transform in (jax.grad, jax.jacfwd, jax.jacrev):
        functions.append(transform(functions[-1]))
    return [function(logits) for function in functions]


@pytest.mark.parametrize("label", [0, 1, 2])
@pytest.mark.parametrize(
    "logits", [(0, 0, 0), (1, 1, -2), (0.5, -1, 2), (20, 0, 3), (-40, 30, 0), (1000, 960, 950)]
)
def test_multinomial_derivatives_match_mpmath(dtype, logits, label):
    def compute_loss(*logits):
        return mpmath.log(sum(map(mpmath.exp, logits))) - logits[label]

    derivatives = compute_derivatives(np.array(logits, dtype), np.int32(label))
    with mpmath.workdps(60):
        for order, actual in enumerate(derivatives):
            expected = np.zeros(actual.shape)
            for index in np.ndindex(actual.shape):
                orders = np.bincount(np.array(index, int), minlength=3).tolist()
                expected[index] = mpmath.diff(compute_loss, logits, orders)
            # Entries of the third order vanish where a probability is 1/2.
            atol = np.abs(expected).max() * np.finfo(dtype).eps if order == 3 else 0
            rtol, atol = 16 * np.finfo(dtype).eps, 16 * atol + np.finfo(dtype).tiny
            np.testing.assert_allclose(actual, expected, rtol, atol)


@given(
    arrays(float, (2, 3), elements=st.floats(-30, 30)),
    arrays(float, (4, 3), elements=st.floats(0.01, 1)),
)
def test_multinomial_soft_labels_agree_with_scipy(params, labels):
    labels /= labels.sum(axis=1, keepdims=True)
    expected = -np.sum(labels * log_softmax(FEATURES @ params, axis=1)) / 4
    assert MultinomialRegressionLoss(FEATURES, labels)(params) == pytest.approx(expected, 1e-12)


def test_multinomial_derivatives_in_soft_labels_match_finite_differences(rng):
    def compute_loss(params, label_logits):
        return MultinomialRegressionLoss(FEATURES, jax.nn.softmax(label_logits))(params)

    check_grads(jax.jit(compute_loss), (rng.normal(size=(2, 3)), rng.normal(size=(4, 3))), order=2)


def test_multinomial_is_differentiable_in_the_features(lenient, rng):
    params, labels = rng.normal(size=(2, 3)), np.array([2, 0, 1, 2])
    actual = jax.grad(lambda x: MultinomialRegressionLoss(x, labels)(params))(FEATURES)
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    expected = jax.grad(lambda x: cross_entropy(x @ params, labels).mean())(FEATURES)
    np.testing.assert_allclose(actual, expected, 1e-12)


@pytest.mark.parametrize(
    ("loss_type", "class_count"), [(LogisticRegressionLoss, 2), (MultinomialRegressionLoss, 3)]
)
def test_a_fit_with_an_unpenalised_intercept_matches_scikit_learn(rng, loss_type, class_count):
    features, labels = load_wine(return_X_y=True)
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    labels, weights = labels % class_count, rng.uniform(0, 2, len(labels))
    model = LogisticRegression(solver="newton-cg", tol=1e-13).fit(features, labels, weights)
    expected = np.c_[model.coef_, model.intercept_].T.squeeze()

    l2 = np.r_[np.full(13, 1 / weights.sum()), 0]
    loss = loss_type(np.c_[features, np.ones(len(labels))], labels, l2=l2, weights=weights)
    fit = jll.solve(loss, np.zeros_like(expected))
    assert fit.status == Status.CONVERGED
    np.testing.assert_allclose(fit.params, expected, 0, 2e-8)


@for_both_losses
def test_the_curvature_bound_is_attained_at_zero_with_two_classes(loss_type):
    loss = loss_type(FEATURES, LABELS, l2=[0.5, 0.1], weights=[1, 2, 3, 4])
    params = np.zeros_like(PARAMS[loss_type])
    eigenvalues = np.linalg.eigvalsh(jax.hessian(loss)(params).reshape(params.size, -1))
    assert loss.curvature_bound == pytest.approx(eigenvalues[-1])
    assert loss.curvature_floor == 0.1


compute_hessian = jax.jit(lambda loss, params: jax.hessian(loss)(params))


@given(arrays(float, (2, 4), elements=st.floats(-8, 8)))
def test_the_multinomial_curvature_lies_between_the_floor_and_the_bound(params):
    loss = MultinomialRegressionLoss(FEATURES, [0, 3, 1, 2], l2=[0.5, 0.1])
    eigenvalues = np.linalg.eigvalsh(compute_hessian(loss, params).reshape(8, 8))
    assert loss.curvature_floor - 1e-12 <= eigenvalues[0]
    assert eigenvalues[-1] <= loss.curvature_bound + 1e-12


def test_separable_classes_never_converge(dtype):
    loss = MultinomialRegressionLoss(np.eye(3), [0, 1, 2])
    assert jll.solve(loss, np.zeros((3, 3)), max_steps=500).status != Status.CONVERGED


@for_both_losses
@pytest.mark.parametrize(
    "convert",
    [
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        scipy.sparse.dok_array,
        lambda x: scipy.sparse.coo_array(x.astype(int)),
        BCOO.fromdense,
        BCSR.fromdense,
        lambda x: pd.DataFrame(x).convert_dtypes(),
        lambda x: pd.DataFrame(x).astype({0: bool, 1: "category"}),
    ],
)
def test_forms_of_features(loss_type, convert):
    loss, dense = (loss_type(x, LABELS) for x in (convert(FEATURES), FEATURES))
    params = PARAMS[loss_type]
    value, gradient = jax.value_and_grad(loss)(params)
    assert value == pytest.approx(ROW_LOSSES.mean())
    np.testing.assert_allclose(gradient, jax.grad(dense)(params), 1e-12)
    assert isinstance(loss.features, BCOO) != isinstance(convert(FEATURES), pd.DataFrame)


def test_sparse_features_can_be_traced_and_fitted():
    loss_type = MultinomialRegressionLoss

    def fit(features):
        return jll.solve(loss_type(features, LABELS, l2=0.1), PARAMS[loss_type]).params

    gradient = jax.grad(loss_type(FEATURES, LABELS, l2=0.1))(jax.jit(fit)(BCSR.fromdense(FEATURES)))
    assert np.abs(gradient).max() < 1e-7


@for_both_losses
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x[:, None],
        lambda x: x[:, None].tolist(),
        lambda x: jnp.asarray(x[:, None], float),
        pd.DataFrame,
        lambda x: pd.Series(x, dtype="Int64"),
        lambda x: pd.Series(x, dtype="category"),
        lambda x: pd.Series(x).iloc[[2, 0, 3, 1]],
    ],
)
def test_forms_of_labels_and_weights(loss_type, convert):
    weights = np.arange(1, 5)
    loss = loss_type(pd.DataFrame(FEATURES), convert(LABELS), weights=convert(weights))
    assert loss(PARAMS[loss_type]) == pytest.approx(np.average(ROW_LOSSES, weights=weights))


@pytest.mark.parametrize(
    "convert", [list, np.array, pd.Series, pd.Categorical, pd.DataFrame, pd.get_dummies]
)
def test_class_names_are_sorted(convert):
    loss = MultinomialRegressionLoss(FEATURES, convert(["yes", "no", "no", "yes"]))
    assert loss.classes == ("no", "yes")
    assert loss(PARAMS[MultinomialRegressionLoss]) == pytest.approx(ROW_LOSSES.mean())


@pytest.mark.parametrize("offset", [0.5, np.float32(0.5), jnp.array(0.5), [[0.5]] * 4])
def test_forms_of_offsets(offset):
    loss = LogisticRegressionLoss(FEATURES, LABELS, offsets=offset)
    expected = np.logaddexp(0, (1 - 2 * LABELS) * 0.5).mean()
    assert loss(np.zeros(2)) == pytest.approx(expected)


@for_both_losses
@pytest.mark.parametrize("l2", [[0, 3], {"b": 3, "a": 0}, pd.Series({"b": 3, "a": 0})])
def test_l2_for_each_column(loss_type, l2):
    loss = loss_type(pd.DataFrame(FEATURES, columns=["a", "b"]), LABELS, l2=l2)
    params = PARAMS[loss_type]
    assert loss(params) == pytest.approx(ROW_LOSSES.mean() + 1.5 * np.sum(params[1] ** 2))


def make_frame(column):
    return pd.DataFrame({"ones": 1.0, "age": column}, index=range(4))


@for_both_losses
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": make_frame([1, pd.NA, 2, 3])}, "column 'age' has a missing value at index 1"),
        ({"features": make_frame(pd.array([1, 2, None, 3]))}, "column 'age' has a missing value"),
        ({"features": make_frame(pd.array([True, None] * 2))}, "column 'age' has a missing value"),
        ({"features": make_frame([1, 2, np.inf, 3])}, "column 'age' must be finite, got inf"),
        ({"features": make_frame(list("abcd"))}, "column 'age' must be a real number"),
        ({"features": make_frame(pd.Categorical(list("abab")))}, "column 'age' must be a real"),
        ({"features": make_frame(pd.date_range("2020", periods=4))}, "column 'age' must be a real"),
        ({"features": scipy.sparse.csr_array(FEATURES * np.nan)}, "features must be finite"),
        ({"features": scipy.sparse.coo_array(np.ones(4))}, r"shape \(rows, columns\)"),
        ({"labels": pd.Series([1, 0, pd.NA, 1])}, "labels has a missing value at index 2"),
        ({"labels": [1, 0, -1, 1]}, "labels must be .* got -1.0 at index 2"),
        ({"labels": [1, 0]}, r"labels must have shape \(4,\)"),
        ({"weights": np.zeros(4)}, "largest of the weights must be positive"),
        ({"l2": [1, 2, 3]}, r"each of the 2 columns, got shape \(3,\)"),
        ({"l2": [1, -2]}, "l2 must be non-negative"),
        ({"features": make_frame(1), "l2": {"ones": 0}}, "no value for the column 'age'"),
    ],
)
def test_bad_input(loss_type, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loss_type(**{"features": FEATURES, "labels": LABELS} | arguments)


@pytest.mark.parametrize(
    ("labels", "shape", "message"),
    [
        ([0, 1, 2, 0.5], (2, 3), "class indices .* got 0.5 at index 3"),
        (["a", 1, "b", None], (2, 3), "all strings or all numbers"),
        (np.ones((4, 3)), (2, 3), "sum of each row of labels must be 1, got 3.0"),
        ([1, 2, 3, 1], (2, 3), r"\(columns, classes\) = \(2, 4\).*range\(0, 4\)"),
        ([0, 1, 2, 1], (3, 2), r"\(columns, classes\) = \(2, 3\)"),
        ([0, 1, 2, 1], (2,), r"got shape \(2,\)"),
        (np.eye(4), (2, 5), r"= \(2, 4\)"),
    ],
)
def test_bad_classes(labels, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jll.solve(MultinomialRegressionLoss(FEATURES, labels), np.zeros(shape))


@pytest.mark.parametrize("label", [3, -1, 0.5, np.nan, 2.0**32])
def test_a_bad_traced_label_gives_nan(label):
    value = compute_derivatives(np.zeros(3), np.float64(label))[0]
    assert np.isnan(value)


@for_both_losses
@pytest.mark.parametrize("params_dtype", [jnp.bfloat16, jnp.float32])
def test_the_loss_has_the_dtype_of_the_parameters(loss_type, params_dtype):
    value = loss_type(FEATURES, LABELS)(jnp.asarray(PARAMS[loss_type], params_dtype))
    assert value.dtype == params_dtype
    assert float(value) == pytest.approx(ROW_LOSSES.mean(), float(jnp.finfo(params_dtype).eps))


def test_a_multinomial_loss_can_be_pickled():
    loss = pickle.loads(pickle.dumps(MultinomialRegressionLoss(FEATURES, LABELS)))
    assert loss(PARAMS[MultinomialRegressionLoss]) == pytest.approx(ROW_LOSSES.mean())


@pytest.mark.parametrize(
    ("name", "expected", "params"),
    [
        ("log_loss", lambda: jll.LogLoss(0.3), 1.0),
        ("regression_loss", lambda: LogisticRegressionLoss(np.eye(2), [0, 1], l2=0.5), np.ones(2)),
    ],
)
def test_the_fields_of_format_1_still_work(float32, name, expected, params):
    loss = pickle.loads((Path(__file__).parents[1] / f"data/format_1/{name}.pickle").read_bytes())
    assert jax.jit(lambda loss: loss(params))(loss) == pytest.approx(expected()(params))
    assert loss.curvature_bound == expected().curvature_bound


SHARDED_SCRIPT = """
import jax, numpy as np, jaxlogloss as jll
from jax.sharding import NamedSharding, PartitionSpec as P
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
mesh, rng = jax.make_mesh((4,), ("data",)), np.random.default_rng(0)
features, weights = rng.normal(size=(404, 8)), rng.uniform(size=404)

def shard(array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))

evaluate = jax.jit(lambda loss, params: jax.value_and_grad(loss)(params))
for loss_type, labels, params in [
    (jll.LogisticRegressionLoss, rng.uniform(size=404) < 0.5, np.ones(8, np.float32)),
    (jll.MultinomialRegressionLoss, rng.integers(3, size=404), np.eye(8, 3, dtype=np.float32)),
]:
    reference = loss_type(features, labels, l2=0.1, weights=weights)
    value, gradient = evaluate(reference, params)
    rows = shard(features, "data"), shard(labels, "data")
    loss = loss_type(*rows, l2=0.1, weights=shard(weights, "data"))
    assert loss.features.sharding.spec[0] == loss.labels.sharding.spec[0] == "data"
    np.testing.assert_allclose(loss(params), value, 1e-5)
    np.testing.assert_allclose(loss.curvature_bound, reference.curvature_bound, 1e-4)
    with jax.set_mesh(mesh):
        program = evaluate.lower(loss, params).compile()
        assert "all-gather" not in program.as_text() and "[404" not in program.as_text()
        np.testing.assert_allclose(program(loss, params)[1], gradient, 1e-4, 1e-6)
        fits = [jll.solve(x, params).params for x in (loss, reference)]
        np.testing.assert_allclose(*fits, atol=1e-3)
        traced = jax.jit(lambda *x: loss_type(*x, l2=0.1, weights=weights)(params))(*rows)
        np.testing.assert_allclose(traced, value, 1e-5)
        loss = loss_type(shard(features, None, "data"), labels, l2=0.1, weights=weights)
        sharded_gradient = evaluate(loss, shard(params, "data"))[1]
        assert sharded_gradient.sharding.spec[0] == "data"
        np.testing.assert_allclose(sharded_gradient, gradient, 1e-4, 1e-6)
"""


def test_sharded_data_stays_sharded():
    subprocess.run([sys.executable, "-c", SHARDED_SCRIPT], check=True)
