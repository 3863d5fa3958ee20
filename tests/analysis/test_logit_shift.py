import subprocess
import sys

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.optimize import brentq
from scipy.special import expit, logit

import jaxlogloss as jll


def solve_with_brent(logits, target, weights=None):
    def compute_residual(shift):
        return np.average(expit(np.asarray(logits, float) + shift), weights=weights) - target

    return brentq(compute_residual, -200, 200, xtol=1e-14)


def test_a_case_where_plain_newton_diverges():
    assert jll.logit_shift(logit([0.01, 0.99]), 0.6) == pytest.approx(3.2113668021792723, 1e-13)


@given(
    logits=st.lists(st.sampled_from([-50, 0, 50]) | st.floats(-50, 50), min_size=6, max_size=6),
    weights=st.lists(st.sampled_from([1, 1e-6, 1e6]), min_size=6, max_size=6),
    target=st.sampled_from([1e-9, 0.5, 1 - 1e-9]) | st.floats(1e-12, 0.999),
)
def test_the_mean_probability_meets_the_target(dtype, logits, weights, target):
    logits = np.array(logits, dtype)
    shift = float(jll.logit_shift(logits, target, weights=weights))
    with mpmath.workdps(80):
        positive, negative = (
            mpmath.fdot(weights, [mpmath.sigmoid(sign * (float(x) + shift)) for x in logits])
            for sign in (1, -1)
        )
        assert abs(mpmath.log(positive / negative) - logit(target)) < 200 * np.finfo(dtype).eps


def test_groups_match_brent(dtype, rng):
    groups, targets = rng.integers(0, 40, 3000), 10 ** rng.uniform(-9, -0.01, 41)
    logits, weights = rng.normal(0, 8, 3000).astype(dtype), rng.uniform(0, 1, 3000)
    expected = [
        solve_with_brent(logits[groups == g], targets[g], weights[groups == g]) for g in range(40)
    ]
    for shift in (jll.logit_shift, jax.jit(jll.logit_shift)):
        actual = shift(logits, targets, groups=groups, weights=weights)
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, [*expected, np.nan], atol=400 * np.finfo(dtype).eps)


def test_huge_float32_groups_keep_their_precision(float32, rng):
    logits, groups = rng.normal(-2, 1, 4 * 10**6).astype(np.float32), np.arange(4 * 10**6) % 2
    expected = [solve_with_brent(logits[g::2], target) for g, target in enumerate([0.3, 0.9])]
    np.testing.assert_allclose(jll.logit_shift(logits, [0.3, 0.9], groups=groups), expected, 2e-5)


def test_derivatives_match_finite_differences(rng):
    def compute_shifts(logits, target, weights):
        return jll.logit_shift(logits, target, groups=np.arange(9) % 3, weights=weights)

    arguments = rng.normal(size=9), np.array([0.2, 0.5, 0.7]), rng.uniform(1, 2, 9)
    check_grads(compute_shifts, arguments, order=2, atol=1e-4, rtol=1e-4)


def test_an_empty_group_does_not_affect_other_derivatives():
    def compute_first_shift(logits):
        return jll.logit_shift(logits, [0.3, 0.5], groups=[0, 0])[0]

    np.testing.assert_allclose(jax.grad(compute_first_shift)(jnp.zeros(2)), [-0.5, -0.5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": [0, 2]}, "groups must be codes from 0 to 1.*got 2 at index 1"),
        ({"groups": [-1, 0]}, "got -1"),
        ({"groups": [0.0, 1.0]}, "integer codes"),
        ({"groups": [0]}, r"groups must have shape \(2,\)"),
        ({"groups": None}, "one rate unless groups"),
        ({"target": [0.5, 1.0]}, "target must be strictly between 0 and 1, got 1.0"),
        ({"weights": [1, -1]}, "weights must be non-negative"),
        ({"logits": [0, np.nan]}, "logits must be finite"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jll.logit_shift(**{"logits": [0, 1], "target": [0.3, 0.5], "groups": [0, 1]} | arguments)


def test_bad_traced_input_gives_nan():
    shift = jax.jit(lambda t, groups: jll.logit_shift(jnp.zeros(2), t, groups=groups))
    np.testing.assert_allclose(shift(np.array([1.5, 0.5]), np.array([0, 1])), [np.nan, 0])
    for code in (2, -1, 2**32):
        assert np.isnan(shift(np.array([0.3, 0.5]), np.array([0, code]))).all()


@pytest.mark.parametrize("layout", ["contiguous", "shuffled", "identical logits"])
def test_one_huge_float32_group_among_many_singletons(float32, rng, layout):
    row_count, singleton_count = 3 * 10**6, 10**5
    logits = rng.normal(-2, 1, row_count).astype(np.float32)
    groups = np.maximum(np.arange(row_count) - (row_count - singleton_count - 1), 0)
    if layout == "shuffled":
        rng.shuffle(groups)
    if layout == "identical logits":
        logits[groups == 0] = -2.1
    targets, is_singleton = rng.uniform(0.1, 0.9, singleton_count + 1), groups > 0
    shifts = np.asarray(jll.logit_shift(logits, targets, groups=groups))
    assert shifts[0] == pytest.approx(solve_with_brent(logits[~is_singleton], targets[0]), abs=2e-5)
    expected = logit(targets[groups[is_singleton]]) - logits[is_singleton]
    np.testing.assert_allclose(shifts[groups[is_singleton]], expected, atol=3e-6)


def test_the_derivative_for_a_huge_float32_group_is_accurate(float32, rng):
    logits, groups = np.zeros(10**6, np.float32), np.maximum(np.arange(10**6) - 900_000, 0)
    targets = np.full(10**5, 0.3, np.float32)
    gradient = jax.grad(lambda x: jll.logit_shift(logits, x, groups=groups).sum())(targets)
    np.testing.assert_allclose(gradient, 1 / 0.21, 2e-5)


NAMES = ["b", "a", "c", "a", "b", "c"]
LOGITS = np.array([0.5, -1.0, 2.0, 0.0, 1.5, -3.0])
RATES = {"c": 0.2, "unused": 0.5, "a": 0.6, "b": 0.3}
SHIFTS = {name: solve_with_brent(LOGITS[np.equal(NAMES, name)], RATES[name]) for name in "abc"}


@pytest.mark.parametrize("make_target", [dict, pd.Series])
@pytest.mark.parametrize(
    "groups",
    [
        NAMES,
        np.array(NAMES),
        np.array(NAMES, object)[:, None],
        pd.Series(NAMES),
        pd.DataFrame({"county": NAMES}),
        pd.Categorical(NAMES, ["z", "c", "b", "a"]),
        pd.Series(NAMES, dtype="category"),
    ],
    ids=lambda groups: type(groups).__name__,
)
def test_labelled_groups_give_shifts_with_the_same_labels(groups, make_target):
    target = make_target(RATES)
    shifts = jll.logit_shift(LOGITS, target, groups=groups)
    assert type(shifts) is type(target) and list(shifts.keys()) == list(RATES)
    assert dict(shifts) == pytest.approx(SHIFTS | {"unused": np.nan}, nan_ok=True)


@pytest.mark.parametrize("labels", [(1, 0), (70, -3), (2**40, 5), (True, False)])
def test_integer_targets_are_read_by_label(labels):
    groups, target = np.array(labels[::-1]), pd.Series(dict(zip(labels, [0.6, 0.3], strict=True)))
    expected = pytest.approx(dict(zip(labels, logit([0.6, 0.3]) - [1, 0], strict=True)))

    def compute_shifts(groups):
        return jll.logit_shift([0.0, 1.0], target, groups=groups)

    assert compute_shifts(groups).to_dict() == expected
    assert compute_shifts(jnp.asarray(groups)).to_dict() == expected
    assert jax.jit(compute_shifts)(groups) == expected


def test_a_traced_group_with_no_target_gives_nan():
    shifts = jax.jit(lambda x: jll.logit_shift([0, 1], {3: 0.5, 7: 0.5}, groups=x))(
        np.array([3, 4])
    )
    assert np.isnan(list(shifts.values())).all()


def test_labelled_targets_are_differentiable():
    gradient = jax.grad(lambda x: jll.logit_shift([0, 0], x, groups=["a", "b"])["b"])
    assert gradient({"a": 0.5, "b": 0.3}) == pytest.approx({"a": 0, "b": 1 / 0.21})


def test_groups_of_several_columns():
    frame = pd.DataFrame({"county": NAMES, "sex": list("ffmmff"), "rate": np.linspace(0.1, 0.6, 6)})
    target = frame.groupby(["county", "sex"])["rate"].mean()
    shifts = jll.logit_shift(LOGITS, target, groups=frame[["county", "sex"]])
    assert shifts["b", "f"] == pytest.approx(solve_with_brent(LOGITS[[0, 4]], 0.3))


@given(st.permutations(range(6)), st.permutations(range(6)))
def test_series_are_matched_by_their_indexes(group_order, weight_order):
    frame = pd.DataFrame({"x": LOGITS, "g": NAMES, "w": np.arange(1.0, 7)}, index=list("uvwxyz"))
    shifts = jll.logit_shift(
        frame["x"],
        RATES,
        groups=frame["g"].iloc[group_order],
        weights=frame["w"].iloc[weight_order],
    )
    assert shifts["a"] == pytest.approx(solve_with_brent(LOGITS[[1, 3]], 0.6, [2, 4]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": ["a", "x"]}, "no rate for the group 'x'"),
        ({"groups": pd.Series(["a", None])}, "groups has a missing value at index 1"),
        ({"groups": [["a"], ["a", "b"]]}, "one label for each row"),
        ({"groups": jnp.array([0, 1])}, "labels of target must be integers"),
        ({"groups": jnp.array([0, 1]), "target": {0: 0.5}}, "labels of target, got 1 at index 1"),
        ({"target": [0.3, 0.5]}, "unless target is a mapping or a series"),
        ({"target": {"a": 0.3, "b": 1}}, r"target\['b'\] must be strictly between 0 and 1"),
        ({"target": pd.Series([0.3, 0.4], ["a", "a"])}, "label 'a' twice"),
        ({"target": {}}, "one rate for each group"),
        ({"weights": pd.Series([1, pd.NA], [5, 6])}, "weights has a missing value at index 6"),
        ({"weights": pd.Series([1, 1], [6, 7])}, "index of weights does not match .* logits"),
    ],
)
def test_bad_labelled_input(arguments, message):
    defaults = {"logits": pd.Series([0, 1], [5, 6]), "target": RATES, "groups": ["a", "b"]}
    with pytest.raises((TypeError, ValueError), match=message):
        jll.logit_shift(**defaults | arguments)


SHARDED_SCRIPT = """
import jax, numpy as np, jaxlogloss as jll
from jax.sharding import NamedSharding, PartitionSpec as P
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
mesh, rng = jax.make_mesh((4,), ("rows",)), np.random.default_rng(0)
logits, groups = rng.normal(size=4000).astype(np.float32), rng.integers(3, size=4000)
target = np.float32([0.2, 0.5, 0.7])
sharded = jax.device_put((logits, groups), NamedSharding(mesh, P("rows")))

def compute_shifts(logits, groups):
    return jll.logit_shift(logits, target, groups=groups)

def compute_gradient(logits, groups):
    return jax.grad(lambda x: compute_shifts(x, groups)[1])(logits)

def check(shifts, logits, groups):
    probabilities = 1 / (1 + np.exp(-logits - np.asarray(shifts)[groups]))
    means = np.bincount(groups, probabilities) / np.bincount(groups)
    np.testing.assert_allclose(means, target, 1e-5)

check(compute_shifts(*sharded), logits, groups)
by_label = jll.logit_shift(sharded[0], dict(enumerate(target)), groups=sharded[1])
check(list(by_label.values()), logits, groups)
with jax.set_mesh(mesh):
    check(compute_shifts(sharded[0], groups), logits, groups)
    program = jax.jit(compute_gradient).lower(*sharded).compile()
    assert "all-gather" not in program.as_text() and "[4000]" not in program.as_text()
    gradient = program(*sharded)
    assert gradient.sharding.spec == P("rows") and abs(gradient.sum() + 1) < 1e-5

    def solve_shard(*shard):
        return compute_shifts(*shard), compute_gradient(*shard)

    shifts, gradient = jax.jit(jax.shard_map(solve_shard, out_specs=P("rows")))(*sharded)
for shard in zip(*(np.asarray(x).reshape(4, -1) for x in (shifts, logits, groups))):
    check(*shard)
np.testing.assert_allclose(np.asarray(gradient).reshape(4, -1).sum(axis=1), -1, 1e-5)
"""


def test_sharded_logits_and_shard_map():
    subprocess.run([sys.executable, "-c", SHARDED_SCRIPT], check=True)
