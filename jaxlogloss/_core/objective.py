"""The objective: a staged loss, with its data and the constant leaves of the parameters."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .dtypes import PyTree, get_working_dtype, use_full_precision
from .jaxprs import iterate_equations
from .parameters import Constants, partition_parameters
from .sharding import get_varying_axes, mark_varying
from .tracing import StagedFunction, stage_function
from .tree_math import VectorLayout, dot, flatten, get_layout
from .validation import validate_callable

Loss = Callable[[PyTree], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss as a function of the trainable arrays alone. It can be passed to `jit`.

    Attributes:
        loss: Over the whole data set.
        batch_loss: For a stochastic loss, the loss of one step, as a function of its index too.
        curvature_floor: For a loss that is known to be convex, a lower bound on its curvature.
        has_known_optimum: Whether the loss declares its one minimiser, as `optimum`.
        layout: If given, the objective takes one flat vector in place of the pytree.
        needs_forward_mode: Whether steps will be differentiated in forward mode, in the
            parameters alone.
    """

    loss: StagedFunction
    batch_loss: StagedFunction | None
    constants: Constants
    curvature_floor: Any
    has_known_optimum: bool = dataclasses.field(metadata={"static": True})
    layout: VectorLayout | None = None
    needs_forward_mode: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, params: PyTree) -> Array:
        return self.loss(self._unflatten(params), self.constants)

    @property
    def is_stochastic(self) -> bool:
        return self.batch_loss is not None

    def evaluate_step(self, step: Array, params: PyTree) -> Array:
        """The loss that step number `step` descends."""
        if self.batch_loss is None:
            return self(params)
        return self.batch_loss(self._unflatten(params), self.constants, step)

    def get_step_loss(self, step: Array, params: PyTree) -> Loss:
        loss = functools.partial(self.evaluate_step, step)
        return enable_forward_mode(loss, params) if self.needs_forward_mode else loss

    def flatten(self, params: PyTree) -> tuple["Objective", Array]:
        """Return this objective as a function of one vector, and `params` as such a vector."""
        return dataclasses.replace(self, layout=get_layout(params)), flatten(params)

    def _unflatten(self, params: PyTree) -> PyTree:
        return params if self.layout is None else self.layout.unflatten(params)


def build_objective(
    loss: Any,
    params: PyTree,
    *,
    name: str = "params",
    full_precision: bool = True,
    take_steps: bool = False,
    upcast: bool = False,
) -> tuple[Objective, PyTree]:
    """Apply the bad-input policy, and return the objective with its trainable parameters.

    Call it outside `jit`, in every call of a public function.

    Args:
        name: The name of `params` in error messages.
        full_precision: Whether matrix products may not be rounded to TF32. The caller must
            evaluate the objective under `use_full_precision` as well.
        take_steps: Whether to stage the minibatch loss too, if `loss` has one.
        upcast: Whether the objective will be called on the parameters in their working dtype.
    """
    validate_callable("loss", loss)
    trainable, constants = partition_parameters(name, params)
    example = trainable
    if upcast:
        dtype = get_working_dtype(trainable)
        example = jax.tree.map(lambda x: x if x.dtype == dtype else x.astype(dtype), trainable)
    with use_full_precision() if full_precision else contextlib.nullcontext():
        staged = stage_function(_evaluate_loss, loss, example, constants)
        is_mapped = staged.program.has_effects or jax.sharding.get_abstract_mesh().manual_axes
        if is_mapped and (axes := _get_output_axes(staged, example, constants)):
            # Under `shard_map`, a start that all shards share varies once it has taken a step.
            mark = functools.partial(mark_varying, axes=axes)
            trainable, example = jax.tree.map(mark, (trainable, example))
            staged = stage_function(_evaluate_loss, loss, example, constants)
    batch_loss = None
    if take_steps and getattr(loss, "is_stochastic", False):
        batch_loss = stage_function(_evaluate_step, loss, example, constants, np.int32(0))
    floor = getattr(loss, "curvature_floor", None)
    return Objective(staged, batch_loss, constants, floor, hasattr(loss, "optimum")), trainable


def enable_forward_mode(loss: Loss, example: PyTree) -> Loss:
    """Return `loss` in a form whose gradient has a JVP in the parameters.

    A `custom_vjp` has no forward mode. The Hessian is symmetric, so its VJP serves.
    """
    equations = iterate_equations(jax.make_jaxpr(lambda x: loss(x))(example).jaxpr)
    if not any(equation.primitive.name == "custom_vjp_call" for equation in equations):
        return loss

    value_and_grad = jax.custom_jvp(lambda params: jax.value_and_grad(loss)(params))
    wrapped = jax.custom_jvp(lambda params: loss(params))

    @value_and_grad.defjvp
    def differentiate_twice(primals: Any, tangents: Any) -> Any:
        (value, grad), pull_back = jax.vjp(jax.value_and_grad(loss), *primals)
        (product,) = pull_back((jnp.zeros_like(value), *tangents))
        return (value, grad), (dot(grad, *tangents).astype(value.dtype), product)

    @wrapped.defjvp
    def differentiate_once(primals: Any, tangents: Any) -> Any:
        value, grad = value_and_grad(*primals)
        return value, dot(grad, *tangents).astype(value.dtype)

    return wrapped


def linearize_gradient(loss: Loss, params: PyTree) -> tuple[Array, PyTree, Callable[..., PyTree]]:
    """Return the value, the gradient, and the Hessian product, which reuses their forward pass."""
    value_and_grad = jax.value_and_grad(enable_forward_mode(loss, params))
    (value, grad), push_forward = jax.linearize(value_and_grad, params)
    return value, grad, lambda tangent: push_forward(tangent)[1]


def validate_loss_value(value: Any) -> Array:
    if not isinstance(value, jax.Array | np.ndarray | np.number | float | int):
        raise TypeError(f"loss must return one number, got a {type(value).__name__}")
    if jnp.size(value) != 1:
        raise ValueError(
            f"loss must return one number, got shape {jnp.shape(value)}: "
            "take its mean, or use jax.vmap for many problems"
        )
    if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        raise TypeError(f"loss must return a real float, got {jnp.result_type(value)}")
    return jnp.reshape(value, ())


def _evaluate_loss(loss: Any, params: PyTree, constants: Constants) -> Array:
    return validate_loss_value(loss(constants.merge(params)))


def _evaluate_step(loss: Any, params: PyTree, constants: Constants, step: Array) -> Array:
    return validate_loss_value(loss.evaluate_step(constants.merge(params), step))


def _get_output_axes(loss: StagedFunction, params: PyTree, constants: Constants) -> frozenset[Any]:
    """The manual mesh axes along which the loss varies. It may not reduce over a mapped axis."""
    jaxpr = jax.make_jaxpr(lambda *x: loss(*x))(params, constants)
    # A collective over an axis that the loss itself binds has no effect.
    for equation in iterate_equations(jaxpr.jaxpr) if jaxpr.effects else ():
        # With `check_vma`, JAX uses `psum_invariant`, whose derivatives are those of the total.
        if equation.primitive.name == "psum":
            raise ValueError(
                f"loss reduces over the mapped axes {equation.params['axes']}, where its "
                "derivatives differ among replicas: shard the data and use jax.jit, or "
                "jax.shard_map with check_vma=True"
            )
    return jaxpr.out_avals[0].manual_axis_type.varying | get_varying_axes(params)
