"""How near an optimizer is to its stability limit."""

from typing import Any

import jax
import optax
from jax import Array
from jax.tree_util import Partial

from .._core.dtypes import PyTree, upcast, use_full_precision
from .._core.objective import Loss, Objective, build_objective
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import flatten
from .._curvature.hessian import finalize_result
from .._linalg.eigenvalues import extreme_eigenvalues
from .._optimizers.gain import (
    StagedOptimizer,
    build_stability_operator,
    compute_gains,
    raise_if_refused,
    stage_optimizer,
    validate_optimizer,
)
from .._optimizers.value_fn import reject_line_search


def compute_stability_ratio(
    loss: Loss,
    params: PyTree,
    optimizer: optax.GradientTransformation,
    optimizer_state: Any = None,
) -> Array:
    """The curvature at `params` over the most that `optimizer` tolerates. Above 1 it oscillates.

    For plain descent it is `learning_rate * sharpness / 2`. Momentum, preconditioning, weight decay
    and schedules are found by differentiating `optimizer.update` at zero gradient. Sign-based,
    normalized and non-diagonal updates have no ratio: they raise `ValueError`, or give NaN under a
    trace.

    Args:
        loss: A function of the parameters.
        params: Any point, such as the current iterate.
        optimizer: An Optax transformation.
        optimizer_state: Its state, which holds the preconditioner and the step count. The default
            is the state after one update at `params`.

    >>> print(f"{compute_stability_ratio(lambda x: x**2 / 2, 1.0, optax.sgd(1.9, 0.9)):.3f}")
    0.500
    """
    optimizer = validate_optimizer(optimizer)
    objective, trainable = build_objective(loss, params, upcast=True)
    value, grads = _evaluate_gradient(objective, trainable)
    if optimizer_state is None:
        _, optimizer_state = optimizer.update(
            grads,
            optimizer.init(trainable),
            trainable,
            value=value,
            grad=grads,
            value_fn=reject_line_search,
        )
    staged = stage_optimizer(optimizer, optimizer_state, trainable, {"value": value})
    ratio, is_refused = _compute_ratio(objective, staged, trainable)
    raise_if_refused(is_refused, optimizer_state)
    return ratio


@jit_with_auto_axes
def _evaluate_gradient(objective: Objective, params: PyTree) -> tuple[Array, PyTree]:
    with use_full_precision():
        return jax.value_and_grad(lambda x: objective(upcast(x)))(params)


@jit_with_auto_axes
def _compute_ratio(
    objective: Objective, optimizer: StagedOptimizer, params: PyTree
) -> tuple[Array, Array]:
    gains = compute_gains(optimizer, params)
    operator = Partial(build_stability_operator, objective, upcast(params), gains)
    (ratio,) = extreme_eigenvalues(operator, flatten(params), (1,))
    return finalize_result(ratio, params), gains.is_refused
