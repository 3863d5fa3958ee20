import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from problems import compute_squared_error, draw_regression, init_network

import jaxlogloss as jll
from jaxlogloss import LogLoss, Status


def build_one_variable(p, lr):
    return LogLoss(p), 0.0, lr


def solve_each(problem, axes, **options):
    points = np.meshgrid(*axes.values(), indexing="ij")
    solutions = jax.vmap(lambda *x: jll.solve(*problem(*x), **options))(*map(np.ravel, points))
    return jax.tree.map(lambda x: x.reshape(points[0].shape + x.shape[1:]), solutions)


def test_each_point_gets_the_verdict_of_solve(dtype):
    # Below the onset of chaos, where the last bit of a product cannot change a verdict.
    axes = {"p": np.linspace(0.01, 0.99, 67), "lr": np.geomspace(0.01, 13.5, 71)}
    grid, expected = (
        run(build_one_variable, axes, max_steps=700) for run in (jll.sweep, solve_each)
    )
    assert set(np.unique(grid.status)) >= {Status.CONVERGED, Status.CYCLE, Status.MAX_STEPS}
    np.testing.assert_array_equal(grid.status, expected.status)
    np.testing.assert_array_equal(grid.period, expected.period)
    converged = grid.status == Status.CONVERGED
    np.testing.assert_allclose(grid.steps[converged], expected.steps[converged], atol=1)
    np.testing.assert_allclose(
        grid.params[converged], expected.params[converged], atol=2 * np.finfo(dtype).eps ** 0.5
    )
    assert grid.params.dtype == dtype and list(grid.axes) == ["p", "lr"]
    np.testing.assert_array_equal(grid.axes["lr"], axes["lr"])


def test_a_regression(rng):
    data = draw_regression(rng)

    def problem(l2, lr):
        return jll.LogisticRegressionLoss(*data, l2=l2), np.zeros(4), lr

    axes = {"l2": [0.0, 0.1, 1.0], "lr": [0.001, 0.5, 1.2, 50.0]}
    grid, expected = (run(problem, axes, max_steps=500) for run in (jll.sweep, solve_each))
    assert set(np.unique(grid.status)) >= {Status.CONVERGED, Status.DIVERGED, Status.MAX_STEPS}
    np.testing.assert_array_equal(grid.status, expected.status)
    np.testing.assert_array_equal(grid.steps, expected.steps)
    np.testing.assert_allclose(grid.params[:, :3], expected.params[:, :3], 1e-9)


def test_per_layer_rates_of_a_network(rng):
    loss = Partial(compute_squared_error, rng.normal(size=(3, 2)), rng.normal(size=(3, 1)))
    start = init_network(rng, 2, 5)
    axes = {"hidden": [0.1, 0.3], "output": [0.1, 0.2, 100]}
    grid = jll.sweep(lambda **rates: (loss, start, rates), axes)
    assert grid.params["hidden"].shape == (2, 3, 2, 5)
    assert grid.status.tolist() == 2 * [[Status.CONVERGED, Status.CONVERGED, Status.DIVERGED]]


def test_the_automatic_rate_and_an_integer_axis():
    def problem(seed):
        return LogLoss(0.3), 100 * jax.random.normal(jax.random.key(seed)), None

    np.testing.assert_allclose(jll.sweep(problem, {"seed": range(9)}).params, np.log(3 / 7), 1e-7)


def test_an_invalid_point_affects_only_itself():
    grid = jll.sweep(build_one_variable, {"p": [0.3, 1.2, np.nan], "lr": [-1, 4, 0]})
    assert np.flatnonzero(grid.status != Status.INVALID).tolist() == [1]
    assert grid.status[0, 1] == Status.CONVERGED and np.isnan(grid.params).sum() == 8


def test_new_values_do_not_recompile(monkeypatch):
    for p, tol in [(0.3, 1e-3), (0.6, 1e-9)]:
        grid = jll.sweep(build_one_variable, {"p": [p], "lr": [1.0, 2.0]}, tol=tol)
        np.testing.assert_allclose(grid.params, np.log(p / (1 - p)), atol=tol)
        monkeypatch.delattr("jaxlogloss._sweep.scheduler.advance_run", raising=False)


def test_axis_values_are_not_silently_rounded_in_float32(float32):
    grid = jll.sweep(lambda p: (LogLoss(p), 0.0, None), {"p": [1 - 1e-7, 0.3]})
    np.testing.assert_allclose(grid.params, [16.118096, np.log(3 / 7)], atol=4e-4)
    for values in ([5 * 10**9], [1, 2**32 + 1], [1.0, 1 + 1e-9]):
        with pytest.raises(ValueError, match=r"axis 'a'.*jax_enable_x64"):
            jll.sweep(lambda a: (jnp.square, 1.0, a), {"a": values})


def test_an_axis_of_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    grid = jll.sweep(
        lambda key: (jnp.square, jax.random.normal(key), 0.1), {"key": keys}, max_steps=0
    )
    np.testing.assert_array_equal(grid.params, jax.vmap(jax.random.normal)(keys))
    assert grid.to_xarray().sizes == {"key": 3} and grid[1:].axes["key"][0] == keys[1]


@pytest.fixture(scope="module")
def study():
    axes = {"lr": [0.1, 0.25, 2.0], "seed": range(2)}
    return jll.sweep(
        lambda lr, seed: (
            lambda w: jnp.sum(w["w"] ** 2),
            {"w": jnp.ones(4) + seed.astype(float)},
            lr,
        ),
        axes,
        max_steps=4,
        metrics=lambda w: w["w"][0],
        record_every=2,
    )


def test_a_grid_is_indexed_like_an_array(study):
    point = study[1, -1]
    assert (point.metrics, point.axes, point.params["w"].shape) == (2 / 16, None, (4,))
    assert str(point).startswith("MAX_STEPS after 4 steps")
    assert study[..., 0].history.loss.shape == (3, 3) and list(study[..., 0].axes) == ["lr"]
    assert study[[2, 0]].axes["lr"].tolist() == [2.0, 0.1]
    assert study[study.loss < 1].loss.tolist() == study.loss[study.loss < 1].tolist()
    with pytest.raises(IndexError):
        study[0, 0, 0]


def test_a_grid_has_named_dimensions_in_xarray(study):
    dataset = study.to_xarray()
    assert dataset["metrics"].mean("seed").idxmin("lr") == 0.25
    assert dataset["history_metrics"].sel(lr=0.25, seed=1, step=2) == 0.5
    assert dataset["params_w"].dims == ("lr", "seed", "params_w_dim_0")
    assert study[0, 0].to_xarray()["initial_loss"] == 4


def test_without_params_memory_does_not_grow_with_the_model():
    def run():
        axes = {"rate": np.linspace(0.1, 0.2, 2000)}
        problem = lambda rate: (lambda w: w @ w, np.ones(10**4), rate)  # noqa: E731
        return jll.sweep(problem, axes, max_steps=1, metrics=jnp.max, keep_params=False)

    run()
    tracemalloc.start()
    grid = run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert grid.params is None and peak < 2000 * 80_000 / 50
    np.testing.assert_allclose(grid.metrics, 1 - 2 * grid.axes["rate"])


def test_a_sweep_can_be_traced_and_differentiated():
    def optima(ps):
        return jll.sweep(build_one_variable, {"p": ps, "lr": [4.0]}).params.sum()

    np.testing.assert_allclose(
        jax.jit(jax.grad(optima))(jnp.array([0.3, 0.5])), [1 / 0.21, 4], 1e-6
    )


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"p": [], "lr": [1]}, "axis 'p' must be a non-empty list"),
        ({"p": [0.3], "rate": [1]}, r"\['p', 'rate'\] do not match problem\(p, lr\)"),
        ({"p": [[0.3]], "lr": [1]}, r"got shape \(1, 1\)"),
        ({}, "at least one axis"),
        ({"p": np.ones(10**6), "lr": np.ones(10**6)}, "1,000,000 x 1,000,000 points"),
    ],
)
def test_bad_axes(axes, message):
    with pytest.raises(ValueError, match=message):
        jll.sweep(build_one_variable, axes)


def test_a_result_that_cannot_fit_is_refused_with_its_size():
    axes = {"a": np.ones(10**4), "b": np.ones(10**4)}
    with pytest.raises(
        ValueError, match=r"10,000 x 10,000 points with its params .* needs 80,00\d\.\d GB"
    ):
        jll.sweep(lambda a, b: (jnp.sum, np.zeros(10**5), a * b), axes)


def test_the_host_holds_little_more_than_the_result():
    axes = {"p": np.linspace(0.1, 0.9, 1000), "lr": np.linspace(3, 5, 1000)}
    jll.sweep(build_one_variable, axes)
    tracemalloc.start()
    grid = jll.sweep(build_one_variable, axes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * sum(leaf.nbytes for leaf in jax.tree.leaves(grid))


def test_progress_is_shown_only_when_asked(capsys):
    jll.sweep(build_one_variable, {"p": [0.3], "lr": [1, 2]})
    assert capsys.readouterr() == ("", "")
    jll.sweep(build_one_variable, {"p": [0.3], "lr": [1, 2]}, progress=True)
    assert re.search(r"100%.* 2/2", capsys.readouterr().err)


def test_curvature_and_stability_serve_as_metrics(lenient):
    def loss(w):
        return jnp.sum(jnp.arange(1.0, 41) * jnp.cosh(w))

    def compute_metrics(w):
        density = jll.estimate_hessian_density(loss, w)
        return {
            "sharpness": jll.sharpness(loss, w),
            "second": jll.compute_hessian_eigenpairs(loss, w, count=2).eigenvalues[1],
            "trace": jll.estimate_hessian_trace(loss, w).trace,
            "mean": density.eigenvalues @ density.weights,
            "ratio": jll.compute_stability_ratio(loss, w, optax.sgd(0.01)),
        }

    axes = {"rate": np.linspace(0.001, 0.02, 16)}
    grid = jll.sweep(
        lambda rate: (loss, np.ones(40), rate), axes, max_steps=3, metrics=compute_metrics
    )
    spectra = np.sort(np.arange(1, 41) * np.cosh(grid.params))
    expected = {"sharpness": spectra[:, -1], "second": spectra[:, -2], "trace": spectra.sum(axis=1)}
    expected |= {"mean": spectra.mean(axis=1), "ratio": 0.005 * spectra[:, -1]}
    for name, values in expected.items():
        np.testing.assert_allclose(grid.metrics[name], values, 1e-5, err_msg=name)
