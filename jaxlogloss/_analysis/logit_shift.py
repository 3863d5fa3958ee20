"""The constant which, added to logits, makes their mean probability a known rate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .._core import validation
from .._core.control_flow import while_loop
from .._core.dtypes import get_working_dtype
from .._core.sharding import jit_with_auto_axes
from .._core.tree_math import replace_zero
from .._linalg.implicit_diff import implicit_root, solve_diagonal
from .._losses import tables
from .._losses.binary import compute_cross_entropy, compute_sigmoid_pair
from .._losses.scalar import expand_probability
from .groups import attach_labels, encode_labels, validate_codes
from .segments import Segments, build_segments


def logit_shift(logits: Any, target: Any, *, groups: Any = None, weights: Any = None) -> Any:
    """The shift s for which the weighted mean of `g(logits + s)` equals `target`, in each group.

    It is differentiable in the logits, targets and weights. A group with no weight gets NaN.
    The result has the form of `target`: an array, or a dict or a series with the same labels.

    Args:
        logits: n finite scores.
        target: A rate strictly between 0 and 1. With `groups`, one for each group, in an array,
            a mapping or a series.
        groups: n labels of `target`, or n indices if `target` is an array.
        weights: n non-negative weights.

    >>> logits = jnp.log(jnp.array([0.01 / 0.99, 0.99 / 0.01]))
    >>> print(f"{logit_shift(logits, 0.6):.4f}")
    3.2114
    >>> shifts = logit_shift([0.0, 1.0], {"north": 0.5, "south": 0.5}, groups=["south", "north"])
    >>> print(f"{shifts['north']:.1f}")
    -1.0
    """
    aligned = tables.align_rows(logits=logits, groups=groups, weights=weights)
    logits, groups, weights = map(tables.squeeze_column, aligned)
    logits = _validate_rows("logits", logits, validation.FINITE)
    dtype = get_working_dtype(logits)
    if weights is not None:
        weights = _validate_rows("weights", weights, validation.NON_NEGATIVE, dtype)
        validation.validate_shape("weights", weights, logits.shape)

    is_labelled = groups is not None and tables.is_labelled(target)
    labels, rates = tables.split_labels("target", target) if is_labelled else ([], target)
    named_rates = ((f"target[{label!r}]", rates[index]) for index, label in enumerate(labels))
    with tables.locate_error(expand_probability, named_rates):
        p, complement, target_logits = expand_probability("target", rates, dtype)
    if groups is None:
        if p.shape not in [(), (1,)]:
            raise ValueError(f"target must be one rate unless groups is given, got shape {p.shape}")
    elif p.ndim != 1 or not p.size:
        raise ValueError(f"target must hold one rate for each group, got shape {p.shape}")
    else:
        groups = encode_labels(groups, labels) if is_labelled else validate_codes(groups, p.size)
        validation.validate_shape("groups", groups, logits.shape)

    shifts = _compute_shifts(logits, p, complement, target_logits, groups, weights)
    return attach_labels(shifts, target) if is_labelled else shifts


def _validate_rows(name: str, value: Any, allowed: validation.Range, dtype: Any = None) -> Any:
    array, is_valid = tables.check_table(name, value, allowed, dtype)
    array = tables.squeeze_column(validation.nan_unless(is_valid, array))
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {array.shape}")
    return array


class _Problem(NamedTuple):
    logits: Array
    weights: Array  # They sum to 1 in each group.
    segments: Segments
    p: Array
    complement: Array

    def compute_loss(self, shifts: Array) -> Array:
        """The log-loss against the targets, whose minimiser is the result."""
        shifts, p, complement = map(self.segments.gather, (shifts, self.p, self.complement))
        return jnp.sum(self.weights * compute_cross_entropy(self.logits + shifts, p, complement))


@jit_with_auto_axes
def _compute_shifts(
    logits: Array, p: Array, complement: Array, target_logits: Array, groups: Any, weights: Any
) -> Array:
    are_codes_valid: Any = True
    if groups is not None:
        # A traced code that is out of range could have belonged to any group.
        are_codes_valid = jnp.all((groups >= 0) & (groups < p.size))
        groups = jnp.clip(groups, 0, p.size - 1)
    upcast_logits = logits.astype(p.dtype)
    segments = build_segments(groups, p.size, upcast_logits)
    if weights is None:
        weights, total_weights = jnp.ones_like(upcast_logits), segments.sizes.astype(p.dtype)
    else:
        total_weights = jax.lax.stop_gradient(segments.sum(weights))
    weights /= segments.gather(replace_zero(total_weights))
    problem = _Problem(upcast_logits, weights, segments, p.ravel(), complement.ravel())
    is_solvable = (total_weights > 0) & are_codes_valid
    target_logits = validation.nan_unless(is_solvable, target_logits.ravel())
    shifts = _find_roots(*jax.lax.stop_gradient((problem, target_logits)))

    is_found = jnp.isfinite(shifts)
    residual = Partial(_compute_residual, problem, is_found)
    shifts = jnp.where(is_found, shifts, 0)
    shifts = implicit_root(solve_diagonal, residual, shifts, jnp.array(True))
    return jnp.where(is_found, shifts, jnp.nan).reshape(p.shape).astype(logits.dtype)


def _compute_residual(problem: _Problem, is_found: Array, shifts: Array) -> Array:
    # A group with no root gets the equation s = 0, or its NaN would enter the others' derivatives.
    return jnp.where(is_found, jax.grad(problem.compute_loss)(shifts), shifts)


class _SearchState(NamedTuple):
    shifts: Array
    lower: Array
    upper: Array
    last_step_size: Array
    is_done: Array
    iteration: Array


def _find_roots(problem: _Problem, target_logits: Array) -> Array:
    """Newton's method on the logit of the mean probability, safeguarded by bisection.

    That logit is nearly linear in the shift, even in the tails where the mean is not.
    """
    limits = jnp.finfo(target_logits.dtype)
    logits, weights, segments = problem.logits, problem.weights, problem.segments

    def take_step(state: _SearchState) -> _SearchState:
        positive, negative = compute_sigmoid_pair(logits + segments.gather(state.shifts))
        terms = jnp.stack([positive, negative, positive * negative], axis=1) * weights[:, None]
        positive, negative, slope = segments.sum(terms).T
        residual = jnp.log(positive / negative) - target_logits
        newton = state.shifts - residual / (slope / positive + slope / negative)
        lower = jnp.where(residual < 0, state.shifts, state.lower)
        upper = jnp.where(residual > 0, state.shifts, state.upper)

        step_size = jnp.abs(newton - state.shifts)
        rounding = 2 * limits.eps * jnp.abs(state.shifts)
        # The error after a Newton step is about the square of its size.
        has_converged = step_size <= limits.eps**0.5 + rounding
        is_contracting = (lower < newton) & (newton < upper)
        is_contracting &= step_size <= state.last_step_size / 2
        shifts = jnp.where(has_converged | is_contracting, newton, lower / 2 + upper / 2)
        is_final = state.is_done | (residual == 0)
        shifts = jnp.where(is_final, state.shifts, shifts)
        has_failed = jnp.isnan(residual)
        return _SearchState(
            shifts=jnp.where(has_failed, jnp.nan, shifts),
            lower=lower,
            upper=upper,
            last_step_size=jnp.abs(shifts - state.shifts),
            is_done=is_final
            | has_converged
            | has_failed
            | (upper - lower <= limits.eps + rounding),
            iteration=state.iteration + 1,
        )

    start = target_logits - segments.sum(weights * logits)
    initial_state = _SearchState(
        shifts=start,
        lower=target_logits - jnp.nanmax(logits, initial=-jnp.inf),
        upper=target_logits - jnp.nanmin(logits, initial=jnp.inf),
        last_step_size=jnp.full_like(start, jnp.inf),
        is_done=jnp.isnan(start),
        iteration=jnp.int32(0),
    )
    # Enough to bisect the whole range of the dtype, with a Newton step in between each time.
    max_iterations = 2 * (limits.maxexp + limits.nmant)
    state = while_loop(
        lambda state: ~state.is_done.all() & (state.iteration < max_iterations),
        take_step,
        initial_state,
    )
    return jnp.where(state.is_done, state.shifts, jnp.nan)
