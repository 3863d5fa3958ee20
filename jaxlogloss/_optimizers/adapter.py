"""The solver's view of an optimizer: a pytree, so that its hyperparameters are data."""

import dataclasses
import weakref
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

from .._core.closures import is_immutable
from .._core.dtypes import PyTree
from .._core.objective import Loss, Objective
from .._core.tracing import StagedFunction, is_inside_transformation, trace_function
from .._core.validation import format_value, validate_learning_rate
from .constant_rate import compute_descent_updates
from .curvature_rate import curvature_rate
from .gain import is_optax_transformation, validate_optimizer
from .line_search import init_rate_state, search_step

_staged_optimizers: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class StepPoint(NamedTuple):
    """All that an optimizer may ask about the iterate."""

    objective: Objective
    step: Any
    params: PyTree
    value: Any
    grads: PyTree


class Optimizer:
    is_monotone: ClassVar[bool] = False  # Whether no step raises the loss, which rules out cycles.
    has_automatic_rate: ClassVar[bool] = False

    def init(self, objective: Objective, params: PyTree) -> PyTree:
        return ()

    def evaluate(self, loss: Loss, params: PyTree, state: PyTree) -> tuple[Array, PyTree]:
        return jax.value_and_grad(loss)(params)

    def update(self, point: StepPoint, state: PyTree) -> tuple[PyTree, PyTree]:
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConstantRate(Optimizer):
    rates: PyTree

    def update(self, point: StepPoint, state: PyTree) -> tuple[PyTree, PyTree]:
        return compute_descent_updates(point.grads, self.rates), state


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FullBatchCurvatureRate(Optimizer):
    """`curvature_rate`, taking each gradient from the line search of the step before."""

    is_monotone: ClassVar[bool] = True
    has_automatic_rate: ClassVar[bool] = True

    def init(self, objective: Objective, params: PyTree) -> PyTree:
        state, (value, grad) = init_rate_state(params), jax.value_and_grad(objective)(params)
        return state._replace(value=value.astype(state.value.dtype), grad=grad)

    def evaluate(self, loss: Loss, params: PyTree, state: PyTree) -> tuple[Array, PyTree]:
        return state.value, state.grad

    def update(self, point: StepPoint, state: PyTree) -> tuple[PyTree, PyTree]:
        return search_step(jax.value_and_grad(point.objective), point.params, point.grads, state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OptaxOptimizer(Optimizer):
    staged_init: StagedFunction
    staged_update: StagedFunction

    def init(self, objective: Objective, params: PyTree) -> PyTree:
        return self.staged_init(params)

    def update(self, point: StepPoint, state: PyTree) -> tuple[PyTree, PyTree]:
        return self.staged_update(point, state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MinibatchCurvatureRate(OptaxOptimizer):
    has_automatic_rate: ClassVar[bool] = True


def build_optimizer(
    objective: Objective, params: PyTree, learning_rate: PyTree, optimizer: Any
) -> Optimizer:
    """Apply the bad-input policy. With neither argument, the rate comes from the curvature."""
    if optimizer is None and learning_rate is None:
        if not objective.is_stochastic:
            return FullBatchCurvatureRate()
        return MinibatchCurvatureRate(*_stage_transformation(curvature_rate(), objective, params))
    if optimizer is None:
        if is_optax_transformation(learning_rate):
            raise TypeError("learning_rate must be a number, got an optimizer: pass optimizer=")
        if callable(learning_rate) and jax.tree_util.all_leaves([learning_rate]):
            raise TypeError(
                f"learning_rate must be a number, got {format_value(learning_rate)}: "
                "for a schedule, pass optimizer=optax.sgd(schedule)"
            )
        return ConstantRate(validate_learning_rate(learning_rate, params))
    if learning_rate is not None:
        raise ValueError(
            f"give learning_rate or optimizer, not both: got {format_value(learning_rate)} "
            "and an optimizer, which has its own learning rate"
        )
    transformation = validate_optimizer(optimizer)
    if is_inside_transformation() or not is_immutable((optimizer.init, optimizer.update)):
        return OptaxOptimizer(*_stage_transformation(transformation, objective, params))
    # Tracing an optimizer can take longer than a short run.
    leaves, structure = jax.tree.flatten((objective, params))
    key = optimizer.init, structure, tuple(map(jax.typeof, leaves)), jax.enable_x64.value
    staged = _staged_optimizers.setdefault(optimizer.update, {})
    if key not in staged:
        staged[key] = OptaxOptimizer(*_stage_transformation(transformation, objective, params))
    return staged[key]


def take_step(
    objective: Objective, optimizer: Optimizer, step: Array, params: PyTree, state: PyTree
) -> tuple[PyTree, PyTree, tuple[Array, PyTree]]:
    """The one step under every driver.

    Returns the next parameters, the next state, and the loss and its gradient before the step.
    """
    value, grads = optimizer.evaluate(objective.get_step_loss(step, params), params, state)
    updates, state = optimizer.update(StepPoint(objective, step, params, value, grads), state)
    return optax.apply_updates(params, updates), state, (value, grads)


def _stage_transformation(
    transformation: Any, objective: Objective, params: PyTree
) -> tuple[StagedFunction, StagedFunction]:
    def init(params: PyTree) -> PyTree:
        # A weak type would change in the first update, and a loop's carry may not change.
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)), transformation.init(params)
        )

    def update(point: StepPoint, state: PyTree) -> tuple[PyTree, PyTree]:
        objective, step, params, value, grads = point
        value_fn = Partial(Objective.evaluate_step, objective, step)
        extras = {"value": value, "grad": grads, "value_fn": value_fn}
        updates, following = transformation.update(grads, state, params, **extras)
        return updates, jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), following, state)

    staged_init, step = trace_function(init, params), np.int32(0)
    state = jax.eval_shape(StagedFunction.__call__, staged_init, params)
    value = jax.eval_shape(Objective.evaluate_step, objective, step, params)
    point = StepPoint(objective, step, params, value, params)
    return staged_init, trace_function(update, point, state)
