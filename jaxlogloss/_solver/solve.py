"""Descent until there is a verdict."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._core.control_flow import max_over_batch, switch, while_loop
from .._core.dtypes import PyTree, cast_result, use_full_precision, use_native_precision_on_cpu
from .._core.objective import Loss
from .._core.sharding import get_explicit_shardings, jit_with_auto_axes
from .._core.tracing import is_inside_transformation
from .._core.tree_math import get_layout
from .._linalg.implicit_diff import implicit_root, push_forward, solve_diagonal, solve_semidefinite
from .._termination.criteria import Check
from .._termination.status import Status
from .iteration import add_metrics, advance_run, build_solution, get_checks
from .solution import Solution
from .state import Mode, Problem, RunState, build_problem, init_run

_CHUNKS_PER_CALL = 256  # Between calls, Python can handle Ctrl-C.


def solve(
    loss: Loss,
    params: PyTree,
    learning_rate: PyTree | None = None,
    *,
    optimizer: Any = None,
    tol: Any = None,
    max_steps: Any = 10_000,
    max_loss: Any = None,
    metrics: Any = None,
    record_every: int | None = None,
) -> Solution:
    """Descend until the run converges, cycles, stalls, diverges or runs out of steps.

    `.params`, `.loss` and `.metrics` are differentiable in the loss's data, and in values that it
    captures, by the implicit-function rule. Their derivatives are NaN unless the run converged.

    Args:
        loss: A function from `params` to a scalar.
        params: The start: any pytree, or a whole Equinox module.
        learning_rate: A positive number, or a pytree prefix of `params` for per-layer rates. With
            neither this nor `optimizer`, the rate comes from the curvature, as in `curvature_rate`.
        optimizer: Any Optax transformation, in place of `learning_rate`.
        tol: The distance to a minimiser, in the largest coordinate, that counts as converged.
            It defaults to the square root of the dtype's epsilon.
        max_steps: The budget of updates.
        max_loss: If given, a loss above it ends the run as `DIVERGED`.
        metrics: A function from `params` to a pytree of arrays, for `.metrics` and `.history`.
        record_every: If given, keep the loss and the metrics at every such step in `.history`.

    >>> from jaxlogloss import LogLoss
    >>> solution = solve(LogLoss(0.5), 1.0, 10.0)
    >>> Status(solution.status).name, int(solution.period)
    ('CYCLE', 2)
    """
    is_traced = is_inside_transformation()
    with contextlib.nullcontext() if is_traced else use_native_precision_on_cpu():
        problem = build_problem(
            loss,
            params,
            learning_rate,
            optimizer,
            tol=tol,
            max_steps=max_steps,
            max_loss=max_loss,
            metrics=metrics,
            record_every=record_every,
        )
        if _is_quick(problem) or is_traced or get_explicit_shardings(problem):
            solution = solve_problem(problem)
        else:
            solution = _solve_eagerly(problem)
    constants = problem.objective.constants
    if constants.structure is None:
        return solution
    return dataclasses.replace(solution, params=constants.merge(solution.params))


@jit_with_auto_axes
def solve_problem(problem: Problem) -> Solution:
    """A whole run as one differentiable program."""
    frozen = jax.lax.stop_gradient(problem)

    def advance_and_check(run: RunState) -> RunState:
        run = _advance_until_paused(frozen, run)
        for check, apply in get_checks(frozen, run).items():
            is_requested = max_over_batch(run.verdict.pending_check == check.value)
            branches: list[Any] = [lambda run: run, functools.partial(apply, frozen)]
            run = switch(is_requested.astype(jnp.int32), branches, run)
        return run

    def is_unfinished(run: RunState) -> Array:
        return max_over_batch(~run.verdict.is_finished)

    solution = build_solution(
        frozen, while_loop(is_unfinished, advance_and_check, init_run(frozen))
    )
    return add_metrics(problem, _attach_derivatives(problem, solution))


def _is_quick(problem: Problem) -> bool:
    """Whether the whole run takes about as long as driving it from Python would."""
    is_small = problem.objective.has_known_optimum and problem.mode is Mode.SCALAR
    return is_small and isinstance(problem.max_steps, np.int32) and bool(problem.max_steps <= 10**6)


def _solve_eagerly(problem: Problem) -> Solution:
    """Python drives the run, so that a check is compiled only if the run requests it."""
    run = _init_run(problem)
    checks = get_checks(problem, run)
    while True:
        run, pending_check, is_finished = _advance(problem, run)
        while (check := Check(int(pending_check))) is not Check.NONE:
            run, pending_check, is_finished = _apply(checks[check], problem, run)
        if is_finished:
            return _finish_run(problem, run)


def _advance_until_paused(problem: Problem, run: RunState) -> RunState:
    run = while_loop(
        lambda carry: max_over_batch(carry[0].verdict.is_stepping) & (carry[1] < _CHUNKS_PER_CALL),
        lambda carry: (advance_run(problem, carry[0]), carry[1] + 1),
        (run, jnp.int32(0)),
    )[0]
    if run.secant is None or problem.objective.curvature_floor is None:
        return run
    # If a convex loss has flattened along the path, Newton's method can say why the run is slow.
    is_slow = run.verdict.is_finished & (run.verdict.status == Status.MAX_STEPS.value)
    has_flattened = 10 * run.secant.curvature < run.secant.peak_curvature
    is_slow &= (run.verdict.error == jnp.inf) & (
        has_flattened | problem.optimizer.has_automatic_rate
    )
    pending_check = jnp.where(is_slow, jnp.int32(Check.MINIMUM), run.verdict.pending_check)
    return run._replace(verdict=run.verdict._replace(pending_check=pending_check))


@jax.jit(static_argnums=0, donate_argnums=2)
def _apply(operation: Any, problem: Problem, run: RunState) -> tuple[RunState, Array, Array]:
    run = operation(problem, run)
    return run, run.verdict.pending_check, run.verdict.is_finished


_advance = functools.partial(_apply, _advance_until_paused)
_init_run = jax.jit(init_run)


@jax.jit
def _finish_run(problem: Problem, run: RunState) -> Solution:
    return add_metrics(problem, build_solution(problem, run))


def _attach_derivatives(problem: Problem, solution: Solution) -> Solution:
    """Return the same values, with the derivatives of a minimiser."""
    flat_objective, root = problem.objective.flatten(solution.params)
    root = implicit_root(
        solve_diagonal if root.size == 1 else solve_semidefinite,
        Partial(lambda loss, x: jax.grad(loss)(x), flat_objective),
        root,
        solution.status == Status.CONVERGED.value,
    )
    params = get_layout(solution.params).unflatten(root)
    evaluate = Partial(lambda loss, x: cast_result(loss(x), x), problem.objective, params)
    return dataclasses.replace(solution, params=params, loss=_reuse_value(evaluate, solution.loss))


@jax.custom_jvp
def _reuse_value(evaluate: Partial, value: Array) -> Array:
    """`evaluate()`, whose value is known: only a derivative adds a copy of the loss."""
    return value


@functools.partial(_reuse_value.defjvp, symbolic_zeros=True)
def _differentiate_reused_value(primals: Any, tangents: Any) -> tuple[Array, Array]:
    with use_full_precision():
        return _reuse_value(*primals), push_forward(lambda f: f(), primals[0], tangents[0])
