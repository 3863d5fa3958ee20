"""The softmax cross-entropy and its derivative rules.

Autodiff of `logsumexp` forms 1 - softmax for the top class, which cancels when a prediction is
confident. The rules below sum over the other classes instead, at every order.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .binary import apply_chain_rule


@jax.custom_jvp
def compute_softmax_cross_entropy(logits: Array, labels: Array) -> Array:
    """The cross-entropy of each row of `logits` against `labels`, whose rows sum to 1."""
    _, excess = _compute_residuals(logits, labels)
    return jnp.log1p(excess[:, 0]) - jnp.sum(labels * _subtract_max(logits), axis=1)


@jax.custom_jvp
def _compute_gradient(logits: Array, labels: Array) -> Array:
    """softmax - labels, over one denominator."""
    residuals, excess = _compute_residuals(logits, labels)
    return (residuals - labels * excess) / (1 + excess)


@jax.custom_jvp
def _compute_softmax(logits: Array) -> Array:
    return jax.nn.softmax(logits, axis=1)


@partial(compute_softmax_cross_entropy.defjvp, symbolic_zeros=True)
def _compute_cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    terms = apply_chain_rule(tangents, _compute_gradient(*primals), -_subtract_max(primals[0]))
    return compute_softmax_cross_entropy(*primals), jnp.sum(terms, axis=1)


@partial(_compute_gradient.defjvp, symbolic_zeros=True)
def _compute_gradient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    softmax_tangent, labels_tangent = tangents
    if not isinstance(softmax_tangent, SymbolicZero):
        softmax_tangent = _compute_softmax_jvp(primals[:1], tangents[:1])[1]
    tangent = apply_chain_rule((softmax_tangent, labels_tangent), jnp.ones_like(primals[0]), -1)
    return _compute_gradient(*primals), tangent


@_compute_softmax.defjvp
def _compute_softmax_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    probabilities, (tangent,) = _compute_softmax(*primals), tangents
    # Softmax ignores a common shift, so measure from the one class whose term could cancel.
    is_top = probabilities > 0.75
    tangent = jnp.where(is_top, 0, tangent - _sum_classes(jnp.where(is_top, tangent, 0)))
    return probabilities, probabilities * (tangent - _sum_classes(probabilities * tangent))


def _compute_residuals(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Return exp(logits - max) - labels, and its sum: the softmax's denominator minus 1.

    Where the top class is the label its residual is exactly 0, so the sum has full precision.
    """
    residuals = jnp.exp(_subtract_max(logits)) - labels
    return residuals, _sum_classes(residuals)


def _subtract_max(logits: Array) -> Array:
    return logits - jnp.max(logits, axis=1, keepdims=True)


def _sum_classes(values: Array) -> Array:
    return jnp.sum(values, axis=1, keepdims=True)
