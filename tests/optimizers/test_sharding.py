"""The transformations on four devices. The device count is fixed at start-up, hence the process."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxlogloss as jll

OPTIMIZER = optax.chain(
    jll.track_sharpness(), jll.track_stability(optax.sgd(1.0, 0.1)), jll.curvature_rate()
)
ROWS = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)


def compute_loss(params, rows):
    return jnp.mean(jnp.cosh((rows * params["a"][None]).sum(axis=1) - 1)) + jnp.sum(
        params["b"] ** 2
    )


def compute_replicated_loss(params, rows):
    return jax.lax.pmean(compute_loss(params, rows), "devices")


def take_step(params, state, rows, loss=compute_loss):
    grads = jax.grad(loss)(params, rows)
    updates, state = OPTIMIZER.update(grads, state, params, value_fn=loss, rows=rows)
    return optax.apply_updates(params, updates), state


def check_results(actual, expected):
    (params, state), (expected_params, expected_state) = actual, expected
    np.testing.assert_allclose(params["a"], expected_params["a"], atol=1e-5)
    for name in ("sharpness", "stability_ratio"):
        np.testing.assert_allclose(
            *(optax.tree.get(x, name) for x in (state, expected_state)), 0.02
        )


def check_four_devices():
    params = {"a": jnp.linspace(0, 0.2, 8), "b": jnp.ones(8)}
    expected = jax.jit(take_step)(params, OPTIMIZER.init(params), ROWS)

    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("devices",), (axis_type,))
        specs = {"a": PartitionSpec("devices"), "b": PartitionSpec()}
        sharded = jax.device_put(params, {k: NamedSharding(mesh, x) for k, x in specs.items()})
        with jax.set_mesh(mesh):
            inputs = sharded, OPTIMIZER.init(sharded)
            outputs = jax.jit(take_step)(*inputs, ROWS)
        check_results(outputs, expected)
        before, after = (
            np.array([any(x.sharding.spec) for x in jax.tree.leaves(tree)])
            for tree in (inputs, outputs)
        )
        # With automatic axes, the compiler is free to shard a replicated leaf too.
        assert after[before].all() and (axis_type is AxisType.Auto or not after[~before].any())

    def take_replicated_step(params, rows):
        return take_step(params, OPTIMIZER.init(params), rows, compute_replicated_loss)

    mesh = jax.make_mesh((4,), ("devices",), (AxisType.Auto,))
    in_specs = PartitionSpec(), PartitionSpec("devices")
    step = jax.shard_map(take_replicated_step, mesh=mesh, in_specs=in_specs, out_specs=in_specs[0])
    check_results(jax.jit(step)(params, ROWS), expected)

    with pytest.raises(ValueError, match="mapped axes"):
        jax.pmap(take_replicated_step, "devices", in_axes=(None, 0))(params, ROWS.reshape(4, 2, 8))


def test_sharded_parameters_and_replicated_data():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-P", __file__], env=environment, check=True, timeout=300)


if __name__ == "__main__":
    check_four_devices()
