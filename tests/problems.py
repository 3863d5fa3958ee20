"""Data and models that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import statsmodels.api as sm
from sklearn.preprocessing import scale

import jaxlogloss as jll


def load_spector():
    data = sm.datasets.spector.load_pandas()
    return data.exog.assign(const=1), data.endog


def fit_unpenalised(features, labels):
    return sm.Logit(labels, features).fit(disp=False, tol=1e-12).params


def add_intercept(features):
    return np.c_[scale(features), np.ones(len(features))]


def draw_regression(rng, rows=60, columns=4):
    features = rng.normal(size=(rows, columns))
    return features, features.sum(axis=1) + 2 * rng.normal(size=rows) > 0


def draw_rotated_matrix(rng, eigenvalues):
    basis = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))[0]
    matrix = basis * eigenvalues @ basis.T
    return (matrix + matrix.T) / 2


def evaluate_quadratic(matrix, center, x):
    return (x - center) @ matrix @ (x - center) / 2


def evaluate_diagonal_quadratic(curvatures, x):
    return jnp.sum(curvatures * x * x) / 2


def init_network(rng, inputs, hidden, outputs=1):
    return {
        "hidden": jnp.asarray(rng.normal(size=(inputs, hidden)) / inputs**0.5),
        "output": jnp.asarray(rng.normal(size=(hidden, outputs)) / hidden**0.5),
    }


def predict(params, x):
    return jnp.tanh(x @ params["hidden"]) @ params["output"]


def compute_squared_error(x, y, params):
    return jnp.mean((predict(params, x) - y) ** 2)


def make_period_four_regression():
    features = np.repeat([1.0, -1.0, 20.0], [250, 200, 6])[:, None]
    return jll.LogisticRegressionLoss(features, np.ones(456))


def train(optimizer, loss, params, steps, state=None):
    """Return the last parameters, the last state, and the parameters before each step."""

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, value_fn=loss)
        return (optax.apply_updates(params, updates), state), params

    state = optimizer.init(params) if state is None else state
    (params, state), path = jax.lax.scan(step, (params, state), length=steps)
    return params, state, path
