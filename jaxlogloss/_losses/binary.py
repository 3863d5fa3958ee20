"""The log-loss formula and its derivative rules.

Autodiff of the stable formula alone would cancel in the tails, and `abs` is not smooth at zero.
The rules below never form 1 - g(x), so every order keeps its relative precision.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._core import validation
from .._core.dtypes import get_working_dtype


def log_loss(logits: Any, labels: Any) -> Array:
    """The logistic log-loss, elementwise: `-y log g(x) - (1 - y) log g(-x)`.

    A drop-in for `optax.sigmoid_binary_cross_entropy`, differentiable to any order in both
    arguments. It checks no values. The result has the dtype of `logits`.

    Args:
        logits: The scores x, which may be infinite.
        labels: Hard, soft or boolean labels y in [0, 1], broadcast against `logits`.

    >>> print(f"{log_loss(0.0, 1):.4f}")
    0.6931
    """
    logits = jnp.asarray(validation.convert_to_real("logits", logits))
    labels = jnp.asarray(validation.convert_to_real("labels", labels))
    try:
        jnp.broadcast_shapes(logits.shape, labels.shape)
    except ValueError:
        raise ValueError(
            f"logits of shape {logits.shape} and labels of shape {labels.shape} do not broadcast"
        ) from None
    return _compute_log_loss(logits, labels)


@jax.jit
def _compute_log_loss(logits: Array, labels: Array) -> Array:
    labels = labels.astype(get_working_dtype(logits))
    return compute_cross_entropy(logits, labels, 1 - labels)


def compute_cross_entropy(x: Array, p: Any, q: Any) -> Array:
    """The log-loss against p, with q = 1 - p passed separately to keep its precision.

    Derivatives in the label flow through p alone.
    """
    dtype = get_working_dtype(x, p)
    operands = jnp.broadcast_arrays(*(jnp.asarray(value).astype(dtype) for value in (x, p, q)))
    return _compute_value(*operands).astype(x.dtype)


@jax.custom_jvp
def _compute_value(x: Array, p: Array, q: Array) -> Array:
    opposite_label = jnp.where(x < 0, p, q)
    # An infinite logit that agrees with a hard label has loss 0, not inf * 0.
    linear_term = jnp.where(opposite_label == 0, 0, opposite_label * jnp.abs(x))
    return jnp.log1p(_compute_decay(x)) + linear_term


@jax.custom_jvp
def _compute_slope(x: Array, p: Array, q: Array) -> Array:
    """q g(x) - p g(-x), over one denominator: this line is the inner loop of every descent."""
    decay = _compute_decay(x)
    return jnp.where(x < 0, q * decay - p, q - p * decay) / (1 + decay)


@jax.custom_jvp
def compute_sigmoid_pair(x: Array) -> tuple[Array, Array]:
    """Return g(x) and g(-x), both to full relative precision, from one `exp`."""
    decay = _compute_decay(x)
    larger = 1 / (1 + decay)
    smaller = decay * larger
    return jnp.where(x < 0, smaller, larger), jnp.where(x < 0, larger, smaller)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def _compute_derivative(order: int, x: Array) -> Array:
    """A derivative of order 2 or more, by Leibniz's rule on g' = g(x) g(-x).

    The program grows with the square of `order`. Nested autodiff would grow exponentially.
    """
    positive, negative = compute_sigmoid_pair(x)
    derivatives = [positive, positive * negative]  # Those of g, from order 0.
    for n in range(1, order - 1):
        cross_terms = (math.comb(n, k) * derivatives[k] * derivatives[n - k] for k in range(1, n))
        derivatives.append((negative - positive) * derivatives[n] - sum(cross_terms))
    return derivatives[-1]


@partial(_compute_value.defjvp, symbolic_zeros=True)
def _compute_value_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    tangent = apply_chain_rule(tangents, x_partial=_compute_slope(*primals), p_partial=-primals[0])
    return _compute_value(*primals), tangent


@partial(_compute_slope.defjvp, symbolic_zeros=True)
def _compute_slope_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    tangent = apply_chain_rule(tangents, x_partial=_compute_derivative(2, primals[0]), p_partial=-1)
    return _compute_slope(*primals), tangent


@compute_sigmoid_pair.defjvp
def _compute_sigmoid_pair_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    tangent = _compute_derivative(2, *primals) * tangents[0]
    return compute_sigmoid_pair(*primals), (tangent, -tangent)


@_compute_derivative.defjvp
def _compute_derivative_jvp(order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    tangent = _compute_derivative(order + 1, *primals) * tangents[0]
    return _compute_derivative(order, *primals), tangent


def _compute_decay(x: Array) -> Array:
    return jnp.exp(-jnp.abs(x))


def apply_chain_rule(tangents: Any, x_partial: Array, p_partial: Any) -> Array:
    """The chain rule, skipping absent tangents, which an infinite logit would turn to NaN."""
    pairs = zip((x_partial, p_partial), tangents[:2], strict=True)
    terms = [factor * dx for factor, dx in pairs if not isinstance(dx, SymbolicZero)]
    return sum(terms[1:], terms[0]) if terms else jnp.zeros_like(x_partial)
