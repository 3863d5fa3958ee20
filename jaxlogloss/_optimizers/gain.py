"""An optimizer's linear response to a gradient and to parameters that alternate in sign.

Descent loses stability in that mode. If the negated responses are the diagonal gains G and D, an
oscillation grows once the largest eigenvalue of G^(1/2) H G^(1/2) + D exceeds 2.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import validation
from .._core.control_flow import scan, while_loop
from .._core.dtypes import PyTree, get_epsilon, get_float_limits, get_working_dtype, is_floating
from .._core.objective import Loss, linearize_gradient
from .._core.sharding import get_varying_axes, mark_like, mark_varying
from .._core.tracing import StagedFunction, trace_function
from .._core.tree_math import flatten, get_layout, has_nan, make_probe_vector
from .value_fn import reject_line_search

_MAX_ITERATIONS = 500
_TINY_GRADIENT = 1e-15  # Its square is a normal float32 number.
_SMALL_GRADIENT = 1e-4  # Above the floor of a normalization, and below a clipping threshold.
_LARGE_GRADIENT = 1e10  # Its square is finite in float32.
_PERIODIC_STATES = (
    optax.MultiStepsState,
    optax.ApplyEvery,
    optax.ConditionallyMaskState,
    optax.ConditionallyTransformState,
)


class StagedOptimizer(NamedTuple):
    """An optimizer at one state, as a pytree that can be passed to `jit`."""

    update: StagedFunction  # Maps (grads, state, params) to (updates, state).
    state: list[Array]  # The floating leaves. The others are constants of `update`.


class Gains(NamedTuple):
    gradient_gain: Array  # G, as a flat vector.
    parameter_gain: Array  # D.
    is_refused: Array  # Whether the gains are NaN because of the update rule, not of its state.


def is_optax_transformation(value: Any) -> bool:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))


def validate_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not is_optax_transformation(optimizer):
        raise TypeError(
            "optimizer must be an Optax transformation, such as optax.adam(1e-3), "
            f"got {validation.format_value(optimizer)}"
        )
    return optax.with_extra_args_support(optimizer)


def stage_optimizer(
    optimizer: optax.GradientTransformationExtraArgs,
    state: Any,
    params: PyTree,
    extras: dict[str, Any],
) -> StagedOptimizer:
    """Trace `optimizer.update` in the working dtype. Call it outside `jit`."""
    if any(isinstance(node, _PERIODIC_STATES) for node in _list_state_nodes(state)):
        raise ValueError(
            f"optimizer with state {_format_state(state)} has no stability ratio, since its rule "
            "differs from step to step: pass the optimizer that it wraps"
        )
    leaves, structure = jax.tree.flatten(state)
    indices = [i for i, leaf in enumerate(leaves) if hasattr(leaf, "dtype") and is_floating(leaf)]
    parameter_dtypes, dtype = set(get_layout(params).dtypes), get_working_dtype(params)

    def widen(leaf: Array) -> Array:
        return leaf.astype(dtype) if leaf.dtype in parameter_dtypes - {dtype} else leaf

    def update(grads: PyTree, floating: list[Array], params: PyTree) -> tuple[PyTree, list[Array]]:
        replacements = dict(zip(indices, floating, strict=True))
        state = jax.tree.unflatten(structure, [replacements.get(*x) for x in enumerate(leaves)])
        arguments = extras | {"grad": grads, "value_fn": reject_line_search}
        updates, state = optimizer.update(grads, state, params, **arguments)
        new_leaves = jax.tree.leaves(state)
        return updates, [new_leaves[index] for index in indices]

    floating, params = jax.tree.map(widen, ([leaves[index] for index in indices], params))
    return StagedOptimizer(trace_function(update, params, floating, params), floating)


def compute_gains(optimizer: StagedOptimizer, params: PyTree) -> Gains:
    """Linearize the update at zero gradient, and test that the result is a diagonal gain."""
    vector = flatten(params)
    layout = get_layout(optax.tree.cast(params, vector.dtype))
    # A square root of the second moment has no derivative at 0.
    state = [jnp.where(x == 0, get_float_limits(x.dtype).tiny ** 0.75, x) for x in optimizer.state]
    probe = make_probe_vector(vector)
    is_perturbed = _mark_one_coordinate(params)

    # One loop runs every experiment, so that the program holds one copy of the update. The columns
    # are the gradient, its tangent, the parameters' tangent, and whether tangents are random.
    experiments = jnp.array(
        [
            [0, 1, 0, 0],  # G.
            [0, 0, 1, 0],  # D.
            [_TINY_GRADIENT, 1, 0, 1],  # The same gains must hold nearby, for any tangent.
            [_TINY_GRADIENT, 0, 1, 1],
            [_LARGE_GRADIENT, 0, 0, 0],  # Which coordinates respond at all.
            [-_LARGE_GRADIENT, 0, 0, 0],
        ],
        vector.dtype,
    )

    def update(grad: Array, state: list[Array], vector: Array) -> tuple[Array, list[Array]]:
        updates, state = optimizer.update(layout.unflatten(grad), state, layout.unflatten(vector))
        return flatten(updates).astype(vector.dtype), state

    def run_experiment(index: Array) -> tuple[Array, Array]:
        grad, grad_tangent, parameter_tangent, uses_probe = experiments[index]
        tangent = jnp.where(uses_probe > 0, probe, 1)
        grads = jnp.where(is_perturbed & (uses_probe > 0), _SMALL_GRADIENT, grad)
        updates, response = _solve_alternating_response(
            update,
            (grads, state, vector),
            (grad_tangent * tangent, parameter_tangent * tangent),
        )
        return index + 1, jnp.where(grad_tangent + parameter_tangent > 0, -response, updates)

    _, results = scan(run_experiment, jnp.int32(0), len(experiments))
    gains, probe_responses, large_updates = results[:2], results[2:4], results[4:]
    expected = gains * probe[None]
    rtol = max(1e-3, 16 * get_epsilon([vector, *state]))
    # Normalization couples the coordinates, or makes the gain jump near zero gradient.
    is_diagonal = abs(probe_responses - expected) <= rtol * abs(expected) + _TINY_GRADIENT**2
    # A zero gain is valid for a frozen coordinate, but not for the derivative of a sign.
    is_linear = (gains[0] > 0) | ((gains[0] == 0) & (large_updates[0] == large_updates[1]))
    is_valid = jnp.all((is_diagonal | is_perturbed[None]) & is_linear[None])
    is_refused = ~is_valid & ~has_nan([vector, *state])
    gradient_gain, parameter_gain = validation.nan_unless(is_valid, gains)
    return Gains(gradient_gain, parameter_gain, is_refused)


def build_stability_operator(
    loss: Loss, params: PyTree, gains: Gains | None = None
) -> Callable[[Array], Array]:
    """The product of flat vectors with (G^(1/2) H G^(1/2) + D) / 2, or with H if no gains."""
    layout, (*_, multiply_hessian) = get_layout(params), linearize_gradient(loss, params)

    def multiply(vector: Array) -> Array:
        return flatten(multiply_hessian(layout.unflatten(vector)))

    if gains is None:
        return multiply
    root = jnp.sqrt(gains.gradient_gain)
    return lambda vector: (root * multiply(root * vector) + gains.parameter_gain * vector) / 2


def raise_if_refused(is_refused: Array, state: Any) -> None:
    if not validation.is_traced(is_refused) and is_refused:
        raise ValueError(
            f"optimizer with state {_format_state(state)} has no stability ratio: near zero "
            "gradient its update is not a negative diagonal multiple of the gradient. Sign-based "
            "and normalized updates (Lion, LAMB, LARS, Adafactor) and non-diagonal preconditioners "
            "(Muon) are not supported"
        )


def _mark_one_coordinate(params: PyTree) -> Array:
    """A flat mask of one entry whose gradient, under normalization, would affect its neighbours."""
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    index = sum(sizes[: sizes.index(max(sizes))]) if max(sizes) > 1 else -1
    return jnp.arange(sum(sizes)) == index


def _solve_alternating_response(
    update: Callable[..., tuple[Array, list[Array]]],
    primals: tuple[Array, list[Array], Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Return the updates, and their steady response to tangents that alternate in sign.

    The state's tangent s alternates too, so -s = E s + b. Richardson iteration solves that, and
    contracts by at least 1/2 for decay rates in [0, 1]. The response is NaN if it fails to.
    """
    # Under `shard_map`, the linearized function takes only tangents that vary as its primals do.
    mark = functools.partial(mark_varying, axes=get_varying_axes(primals))
    primals, tangents = jax.tree.map(mark, (primals, tangents))
    state = primals[1]
    (updates, new_state), push_forward = jax.linearize(update, *primals)
    if not state:
        return updates, push_forward(tangents[0], [], tangents[1])[0]
    layout, rtol = get_layout(state), 4 * get_epsilon(state + new_state)

    def iterate(carry: Any) -> Any:
        iteration_count, _, _, tangent, max_tangent = carry
        state_tangent = mark_like(state, layout.unflatten(tangent))
        response, next_tangent = push_forward(tangents[0], state_tangent, tangents[1])
        change = -(tangent + flatten(next_tangent).astype(tangent.dtype)) / 2
        max_tangent = jnp.maximum(max_tangent, abs(tangent))
        is_running = jnp.any(abs(change) > rtol * max_tangent)
        return iteration_count + 1, is_running, response, tangent + change, max_tangent

    zeros = jnp.zeros_like(flatten(state))
    _, is_running, response, _, _ = while_loop(
        lambda carry: carry[1] & (carry[0] < _MAX_ITERATIONS),
        iterate,
        (jnp.int32(0), jnp.array(True), updates, zeros, zeros),
    )
    return updates, validation.nan_unless(~is_running, response)


def _list_state_nodes(state: Any) -> list[Any]:
    """The named tuples in an optimizer's state, at any depth."""
    nodes: list[Any] = []

    def record(node: Any) -> bool:
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            nodes.append(node)
        return False

    jax.tree.leaves(state, is_leaf=record)
    return nodes


def _format_state(state: Any) -> str:
    names = dict.fromkeys(type(node).__name__ for node in _list_state_nodes(state))
    return f"({', '.join(names)})"
