"""The implicit-function rule, for roots of a function with a symmetric Jacobian."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from .._core.control_flow import while_loop
from .._core.dtypes import PyTree, get_epsilon, use_full_precision
from .._core.tree_math import norm
from .._core.validation import nan_unless
from .conjugate_gradient import Matvec, solve_by_conjugate_gradient
from .equilibration import get_equilibration_probe, init_equilibration, step_equilibration

LinearSolver = Callable[[Matvec, Array], Array]


def solve_semidefinite(matvec: Matvec, rhs: Array) -> Array:
    """Solve a symmetric system, or give NaN if it has no solution."""
    scale = while_loop(
        lambda state: ~state.is_done,
        lambda x: step_equilibration(x, x.scale * matvec(x.scale * get_equilibration_probe(x))),
        init_equilibration(rhs),
    ).scale
    epsilon, rhs_norm = get_epsilon(rhs), norm(scale * rhs)
    result = solve_by_conjugate_gradient(
        lambda vector: scale * matvec(scale * vector),
        scale * rhs,
        epsilon,
        lambda result: result.residual_norm <= epsilon * rhs_norm,
    )
    is_solved = result.residual_norm <= epsilon**0.5 * rhs_norm
    return jnp.where(is_solved, scale * result.solution, jnp.nan)


def solve_diagonal(matvec: Matvec, rhs: Array) -> Array:
    return rhs / matvec(jnp.ones_like(rhs))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit_root(solver: LinearSolver, residual: Partial, root: Array, is_found: Array) -> Array:
    """Return `root`, with the derivatives that keep `residual(root) = 0` as its data changes.

    The derivatives are NaN where the root was not found.
    """
    return root


@partial(implicit_root.defjvp, symbolic_zeros=True)
def _implicit_root_jvp(solver: LinearSolver, primals: Any, tangents: Any) -> tuple[Array, Array]:
    residual, _, is_found = primals
    root = implicit_root(solver, *primals)  # Through the rule again, for the next order.
    with use_full_precision():
        residual_change = push_forward(lambda residual: residual(root), residual, tangents[0])
        # The Jacobian is symmetric, and a `custom_vjp` has no forward mode.
        _, pull_back = jax.vjp(residual, root)
        change = jax.lax.custom_linear_solve(
            lambda x: pull_back(x)[0], -residual_change, solver, symmetric=True
        )
    return root, nan_unless(is_found, change)


def push_forward(function: Callable[[PyTree], Array], data: PyTree, tangents: PyTree) -> Array:
    """`jax.jvp` in only those leaves whose tangents are not symbolic zeros."""
    leaves, structure = jax.tree.flatten(data)
    active = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def evaluate(values: dict[int, Array]) -> Array:
        merged = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, merged))

    return jax.jvp(evaluate, ({index: leaves[index] for index in active},), (active,))[1]
