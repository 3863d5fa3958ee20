"""How an Optax transformation obtains the loss, and which leaves it differentiates."""

import inspect
import numbers
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from .._core import validation
from .._core.dtypes import PyTree, is_floating, use_full_precision
from .._core.objective import Loss, build_objective, validate_loss_value
from .._core.parameters import find_module_scalars, require_parameters
from .._core.tracing import stage_function, trace_function

_LINE_SEARCH_ARGUMENTS = {"value", "grad", "value_fn"}


def validate_bound_loss(name: str, loss: Any) -> None:
    if loss is not None and not callable(loss):
        raise TypeError(
            f"loss must be a function, got {validation.format_value(loss)}. inject_hyperparams "
            f'treats a function as a schedule: write inject_hyperparams({name}, static_args="loss")'
        )


def select_trainable(params: PyTree) -> PyTree:
    """Return `params` with floating leaves, and `None` for each constant. It reads no values."""
    leaves, structure = jax.tree.flatten(params)
    is_hyperparameter = find_module_scalars(jax.tree.map(_hide_number, params))
    has_floating_array = any(hasattr(leaf, "dtype") and is_floating(leaf) for leaf in leaves)

    def select(leaf: Any, is_hyperparameter: bool) -> Any:
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
            if is_floating(leaf):
                return leaf
            if has_floating_array and not jnp.issubdtype(leaf.dtype, jnp.inexact):
                return None
        elif has_floating_array and (is_hyperparameter or callable(leaf) or isinstance(leaf, str)):
            return None
        return jnp.asarray(validation.convert_to_real("params", leaf))

    return jax.tree.unflatten(structure, map(select, leaves, is_hyperparameter))


def select_like(template: PyTree, tree: PyTree) -> PyTree:
    """Return `tree` with `None` wherever `template` has it."""
    return jax.tree.map(lambda x, y: None if x is None else y, template, tree, is_leaf=_is_none)


def fill_missing(tree: PyTree, defaults: PyTree) -> PyTree:
    """Return `tree` with each `None` replaced from `defaults`."""
    return jax.tree.map(lambda x, y: y if x is None else x, tree, defaults, is_leaf=_is_none)


def stage_value_fn(
    name: str, bound_loss: Any, updates: PyTree, params: PyTree, extras: dict[str, Any]
) -> tuple[Loss, PyTree]:
    """Return the loss as a pytree function of the trainable parameters, and those parameters.

    Call it outside `jit`. Unlike `build_objective`, it accepts parameters that are not finite.
    """
    loss = bound_loss if extras.get("value_fn") is None else extras["value_fn"]
    if loss is None:
        prefix = "optimizer, " if name == "track_stability" else ""
        raise ValueError(
            f"{name} needs the loss: call update(grads, state, params, value_fn=loss), or bind it "
            f"with {name}({prefix}loss) if your loop passes no extra arguments"
        )
    validation.validate_callable("value_fn", loss)
    if params is None:
        raise ValueError(f"{name} needs the parameters: call update(grads, state, params)")
    if any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
        raise ValueError(
            f"{name} cannot evaluate the loss under optax.masked or optax.partition, which hide "
            f"some parameters. To freeze some, use optax.chain(optax.freeze(mask), {name}(...))"
        )
    trainable = require_parameters("params", select_trainable(select_like(updates, params)))
    arguments = _select_arguments(loss, extras)

    def evaluate(trainable: PyTree, **overrides: Any) -> Array:
        return _evaluate_loss(loss, fill_missing(trainable, params), **arguments | overrides)

    if jax.sharding.get_abstract_mesh().manual_axes:
        return build_objective(evaluate, trainable)
    with use_full_precision():
        if arguments or len(jax.tree.leaves(trainable)) < len(jax.tree.leaves(params)):
            floats = {key: value for key, value in arguments.items() if isinstance(value, float)}
            staged = _trace_with_floats(evaluate, trainable, floats)
        else:
            staged = stage_function(_evaluate_loss, loss, trainable)
        if validation.is_traced((staged, trainable)):
            _reject_collectives(staged, trainable)
    return staged, trainable


def reject_line_search(*arguments: Any, **keywords: Any) -> NoReturn:
    """The `value_fn` that an optimizer receives while it is linearized."""
    raise ValueError(
        "optimizer has no stability ratio: its update calls value_fn, as a line search does, so "
        "its learning rate depends on the loss"
    )


def _trace_with_floats(function: Any, params: PyTree, floats: dict[str, float]) -> Loss:
    """Make `floats` data, so that new values do not recompile, unless `function` needs values."""
    try:
        staged = trace_function(lambda x, floats: function(x, **floats), params, floats)
    except (TypeError, ValueError):  # A real fault is raised again.
        return trace_function(function, params)
    return Partial(_call_with_floats, staged, floats)


def _reject_collectives(loss: Loss, params: PyTree) -> None:
    effects: Any = jax.make_jaxpr(lambda x: loss(x))(params).effects
    if names := [effect.name for effect in effects if type(effect).__name__ == "NamedAxisEffect"]:
        raise ValueError(
            f"loss communicates over the mapped axes {names}, where its derivatives differ among "
            "replicas: pass the loss of the whole batch"
        )


def _select_arguments(loss: Any, extras: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments that `loss` accepts after the parameters."""
    try:
        signature = inspect.signature(loss).parameters
    except ValueError:  # Some built-in functions have no signature.
        return {}
    names = set(signature)
    if any(x.kind is x.VAR_KEYWORD for x in signature.values()):
        names |= extras.keys() - _LINE_SEARCH_ARGUMENTS
    names -= set(list(signature)[:1])
    return {key: value for key, value in extras.items() if key in names}


def _evaluate_loss(loss: Any, params: PyTree, /, **arguments: Any) -> Array:
    return validate_loss_value(loss(params, **arguments))


def _call_with_floats(function: Any, floats: dict[str, Any], params: PyTree) -> Array:
    return function(params, floats)


def _hide_number(leaf: Any) -> Any:
    """Keeps `find_module_scalars` from counting a list of numbers as one leaf."""
    return object() if isinstance(leaf, numbers.Real) else leaf


def _is_none(node: Any) -> bool:
    return node is None


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
