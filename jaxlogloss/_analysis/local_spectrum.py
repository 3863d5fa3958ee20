"""The curvatures that govern descent near a minimiser, whose Hessian may be singular.

Along a manifold of minimisers there is no error to reduce, so the smallest nonzero eigenvalue sets
the rate. Where the loss does rise along the null space, as x^4 does, convergence is sublinear.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from .._core import validation
from .._core.control_flow import run_if_any
from .._core.dtypes import PyTree, get_epsilon, use_full_precision
from .._core.objective import Objective
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import (
    dot,
    flatten,
    get_layout,
    has_nan,
    make_probe_vector,
    max_abs,
    normalize,
    replace_zero,
)
from .._curvature.hessian import linearize_hessian
from .._linalg.conjugate_gradient import Matvec
from .._linalg.eigenvalues import extreme_eigenvalues
from .._linalg.null_space import MAX_EXACT_SIZE, LowerSpectrum, analyze_lower_spectrum
from .optimum import OPTIMUM_TOLERANCE, refine_optimum

_NEARLY_SINGULAR = 2e-3  # A ratio of eigenvalues, above the error of `extreme_eigenvalues`.
_PROBE_DISTANCE = 16 * OPTIMUM_TOLERANCE
_PERTURBATION_EPSILONS = 64
_REFINEMENT_ERROR = 100 * OPTIMUM_TOLERANCE**4  # Relative. What two Newton steps can leave.


class LocalSpectrum(NamedTuple):
    smallest: Array  # Across the manifold of minimisers, if there is one.
    largest: Array
    is_degenerate: Array  # The loss rises more slowly than any quadratic in some direction.


class _Analysis(NamedTuple):
    lower: LowerSpectrum
    probe: PyTree  # A point near the optimum, along the null space.
    is_steeper_at_probe: Array  # Whether the curvature along the null space is larger there.
    is_vanishing: Array  # Whether the smallest nonzero eigenvalue tends to 0 at the minimiser.


def compute_local_spectrum(objective: Objective, optimum: PyTree, rates: PyTree) -> LocalSpectrum:
    """The spectrum of the Hessian times the learning `rates`, a pytree prefix of `optimum`."""
    spectrum, is_nearly_singular = _compute_extremes(objective, optimum, rates)
    is_traced = validation.is_traced(is_nearly_singular)
    # An eager call compiles the null-space analysis only if it needs it.
    if optax.tree.size(optimum) == 1 or not (is_traced or is_nearly_singular):
        return spectrum
    fixed_objective, point, fixed_rates = jax.lax.stop_gradient((objective, optimum, rates))

    def analyze() -> tuple[_Analysis, Array]:
        analysis = _analyze_null_space(fixed_objective, point, fixed_rates)
        return analysis, refine_optimum(fixed_objective, analysis.probe)[1]

    results = _run_if_needed(is_nearly_singular, analyze) if is_traced else analyze()
    return _correct_spectrum(objective, optimum, rates, spectrum, is_nearly_singular, *results)


def _run_if_needed[Result](is_needed: Array, compute: Callable[[], Result]) -> Result:
    shapes = jax.eval_shape(compute)
    return run_if_any(is_needed, compute, jax.tree.map(jnp.zeros_like, shapes))


def _scale_hessian(objective: Objective, scaling: Array, vector: Array) -> Matvec:
    """sqrt(R) H sqrt(R) is symmetric, and has the eigenvalues of RH."""
    matvec = linearize_hessian(objective, vector)
    return lambda tangent: scaling * matvec(scaling * tangent)


def _flatten_problem(objective: Objective, optimum: PyTree, rates: PyTree) -> Any:
    """Return the arguments of `_scale_hessian`."""
    flat_objective, vector = objective.flatten(optimum)
    rates = jax.tree.map(jnp.full_like, optimum, jax.tree.broadcast(rates, optimum))
    return flat_objective, jnp.sqrt(flatten(rates)), vector


@jit_with_auto_axes
def _compute_extremes(
    objective: Objective, optimum: PyTree, rates: PyTree
) -> tuple[LocalSpectrum, Array]:
    arguments = _flatten_problem(objective, optimum, rates)
    values = extreme_eigenvalues(Partial(_scale_hessian, *arguments), arguments[2], (-1, 1))
    # Rounding can make a zero eigenvalue negative.
    smallest, largest = validation.nan_unless(~has_nan(optimum), jnp.maximum(values, 0))
    spectrum = LocalSpectrum(smallest, largest, largest == 0)
    return spectrum, smallest <= _NEARLY_SINGULAR * largest


@jit_with_auto_axes
def _analyze_null_space(objective: Objective, optimum: PyTree, rates: PyTree) -> _Analysis:
    """The Hessian is uncertain by its change when `optimum` moves by its own error."""
    flat_objective, scaling, vector = _flatten_problem(objective, optimum, rates)
    operator = partial(_scale_hessian, flat_objective, scaling)
    error = max(_PERTURBATION_EPSILONS * get_epsilon(vector), _REFINEMENT_ERROR) * vector
    perturbed = [vector + error * make_probe_vector(vector, seed) for seed in (1, 2)]
    with use_full_precision():
        lower = analyze_lower_spectrum(operator, jnp.stack([vector, *perturbed]))
        direction = scaling * lower.null_vector
        distance = _PROBE_DISTANCE * jnp.maximum(1, max_abs(vector))
        probe = vector + distance * (direction / replace_zero(max_abs(direction)))
        slope = dot(scaling * lower.vector, jax.grad(flat_objective)(vector))
        newton_point = vector - slope / replace_zero(lower.value) * scaling * lower.vector
        unit = normalize(lower.null_vector)
        at_optimum, at_probe, at_newton_point = jax.lax.map(
            lambda x: dot(x[1], operator(x[0])(x[1])),
            (jnp.stack([vector, probe, newton_point]), jnp.stack([unit, unit, lower.vector])),
        )
    return _Analysis(
        lower,
        get_layout(optimum).unflatten(probe),
        is_steeper_at_probe=at_probe > 2 * abs(at_optimum),
        # Near the minimum of x^4 or a higher power, a Newton step more than halves the curvature.
        is_vanishing=at_newton_point < lower.value / 2,
    )


@jit_with_auto_axes
def _correct_spectrum(
    objective: Objective,
    optimum: PyTree,
    rates: PyTree,
    spectrum: LocalSpectrum,
    is_nearly_singular: Array,
    analysis: _Analysis,
    is_probe_minimum: Array,
) -> LocalSpectrum:
    lower = analysis.lower
    is_singular = is_nearly_singular & jnp.any(lower.null_vector != 0)
    is_manifold = is_singular & is_probe_minimum
    is_degenerate = (
        spectrum.is_degenerate
        | (is_singular & ~is_probe_minimum & analysis.is_steeper_at_probe)
        | (is_nearly_singular & analysis.is_vanishing)
    )

    def replace_value(differentiable: Array) -> Array:
        return lower.value + (differentiable - jax.lax.stop_gradient(differentiable))

    with use_full_precision():
        product = _scale_hessian(*_flatten_problem(objective, optimum, rates))(lower.vector)
    is_exact = is_nearly_singular & ~is_singular & (product.size <= MAX_EXACT_SIZE)
    smallest = jnp.where(is_exact, replace_value(spectrum.smallest), spectrum.smallest)
    smallest = jnp.where(is_manifold, replace_value(dot(lower.vector, product)), smallest)
    return LocalSpectrum(smallest, spectrum.largest, is_degenerate)
