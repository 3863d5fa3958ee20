"""The program that wrote these samples. It was run once, on release 0.1.0 (commit a678e11)."""

import contextlib
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxlogloss as jll
from jaxlogloss._cli.main import main


def loss(params):
    return jnp.sum(jnp.array([1.0, 3.0, 0.5]) * jnp.cosh(params["w"] - 1))


def train(optimizer):
    params = {"w": jnp.zeros(3)}
    state = optimizer.init(params)
    for _ in range(3):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, optax.tree.scale(0.1, updates))
    return state


states = {
    "curvature_rate_state": train(jll.curvature_rate(loss)),
    "track_sharpness_state": train(jll.track_sharpness(loss, every=2)),
}
log_loss = jll.LogLoss(0.3)
objects = states | {
    "solution": jll.solve(log_loss, 0.0, 10.0),
    "grid": jll.sweep(lambda p, lr: (jll.LogLoss(p), 0.0, lr), {"p": [0.3, 2], "lr": [4, 10, 20]}),
    "descent": jll.descend(log_loss, 0.0, 4.0, steps=2, save_every=1),
    "learning_rates": jll.learning_rates(log_loss),
    "convergence": jll.convergence(log_loss, 4.0),
    "status": jll.Status.CYCLE,
    "regime": jll.Regime.LINEAR,
    "log_loss": log_loss,
    "regression_loss": jll.LogisticRegressionLoss(np.eye(2), [0, 1], l2=0.5),
}
for name, value in objects.items():
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))
for name, state in states.items():
    Path(f"{name}.msgpack").write_bytes(serialization.to_bytes(state))
main(["sweep", "--logit", "-1:1:3", "--learning-rate", "1:100:5:log", "--out", "sweep.npz"])
with open("run.json", "w") as file, contextlib.redirect_stdout(file):
    main(["run", "--p", "0.3", "--learning-rate", "optimal", "--json"])
