"""Binary and multinomial logistic regression."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .._core import validation
from .._core.dtypes import get_working_dtype
from .._core.sharding import jit_with_auto_axes
from .._linalg.conjugate_gradient import Matvec
from .._linalg.eigenvalues import extreme_eigenvalues
from .binary import log_loss
from .multinomial import compute_softmax_cross_entropy
from .pytree import ValidatedPytree
from .regression_data import RegressionData
from .scalar import LogLoss
from .tables import align_rows


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class _RegressionLoss(ValidatedPytree):
    """The weighted mean of a convex loss of each row's logits, plus a ridge penalty."""

    features: Any
    labels: Array
    l2: Array
    weights: Array | None
    _row_curvature_bound: ClassVar[float]

    @property
    def curvature_bound(self) -> Array:
        """A bound on the curvature everywhere, so that `1 / bound` is safe from any start."""
        return _compute_curvature_bound(self)

    @property
    def curvature_floor(self) -> Array:
        """A lower bound on the curvature everywhere, which shortens the verdict's checks."""
        return self.l2.min() if self.l2.ndim else self.l2

    def _compute_row_losses(self, logits: Array) -> Array:
        raise NotImplementedError

    def _compute_logits(self, coefficients: Array) -> Array:
        def multiply(precision: str) -> Array:
            with jax.default_matmul_precision(precision):
                return self.features.astype(coefficients.dtype) @ coefficients

        # The CPU never rounds operands, and "highest" stops it vectorising this product.
        return jax.lax.platform_dependent(
            cpu=lambda: multiply("default"), default=lambda: multiply("highest")
        )

    def _compute_objective(self, row_losses: Array, coefficients: Array) -> Array:
        dtype = coefficients.dtype
        weights = None if self.weights is None else self.weights.astype(dtype)
        l2 = self.l2.astype(dtype).reshape(-1, *[1] * (coefficients.ndim - 1))
        penalty = jnp.sum(l2 / 2 * coefficients * coefficients)
        return jnp.average(row_losses, weights=weights) + penalty

    def _build_bounding_hessian(self) -> Matvec:
        """The Hessian for one class, if every row had the largest possible curvature."""

        def compute_quadratic(coefficients: Array) -> Array:
            row_losses = self._row_curvature_bound / 2 * self._compute_logits(coefficients) ** 2
            return self._compute_objective(row_losses, coefficients)

        return jax.grad(compute_quadratic)


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class LogisticRegressionLoss(_RegressionLoss):
    """The weighted mean log-loss of `features @ w + offsets`, plus `sum(l2 * w**2) / 2`.

    There is no implied intercept: add a column of ones for one.

    Args:
        features: An (n, d) array, data frame, or sparse matrix of SciPy or JAX.
        labels: n hard, soft or boolean labels in [0, 1].
        l2: The strength of the penalty: one number, or one for each column.
        weights: n non-negative sample weights. Only their ratios matter.
        offsets: One constant or n constants, added to the logits.

    >>> loss = LogisticRegressionLoss([[1.0], [-1.0]], [True, False], l2=0.5)
    >>> print(f"{loss.curvature_bound:.2f}")
    0.75
    """

    offsets: Array | None
    _row_curvature_bound = LogLoss.curvature_bound

    def __init__(
        self, features: Any, labels: Any, *, l2: Any = 0.0, weights: Any = None, offsets: Any = None
    ) -> None:
        features, labels, weights, offsets = align_rows(
            features=features, labels=labels, weights=weights, offsets=offsets
        )
        data = RegressionData(features)
        labels = data.convert_rows("labels", labels, validation.LABEL)
        weights, offsets = data.convert_weights(weights), data.convert_offsets(offsets)
        self._set_fields(data.features, labels, data.convert_l2(l2), weights, offsets)

    def __call__(self, params: Any) -> Array:
        params = validation.convert_to_real("params", params)
        params = params if params.ndim else params.reshape(1)
        return _evaluate(self, validation.validate_shape("params", params, self.features.shape[1:]))

    def _compute_row_losses(self, logits: Array) -> Array:
        if self.offsets is not None:
            logits += self.offsets.astype(logits.dtype)
        return log_loss(logits, self.labels)


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class MultinomialRegressionLoss(_RegressionLoss):
    """The weighted mean softmax cross-entropy of `features @ w`, plus `sum(l2 * w**2) / 2`.

    The parameters `w` have shape (columns, classes). There is no implied intercept: add a column
    of ones for one. `.classes` holds the class of each column of `w`, unless `labels` is traced.

    Args:
        features: An (n, d) array, data frame, or sparse matrix of SciPy or JAX.
        labels: n class indices from 0, n class names (which are sorted), or an (n, classes) array
            whose rows are probabilities.
        l2: The strength of the penalty: one number, or one for each column of `features`.
        weights: n non-negative sample weights. Only their ratios matter.

    >>> loss = MultinomialRegressionLoss([[1.0], [-1.0], [1.0]], ["cat", "dog", "bird"])
    >>> print(loss.classes, f"{loss([[0, 0, 0]]):.4f} {loss.curvature_bound:.2f}")
    ('bird', 'cat', 'dog') 1.0986 0.50
    """

    classes: Sequence[Any]
    _static_count = 1
    _row_curvature_bound = 0.5  # Böhning's bound on the eigenvalues of diag(p) - p p^T.

    def __init__(self, features: Any, labels: Any, *, l2: Any = 0.0, weights: Any = None) -> None:
        features, labels, weights = align_rows(features=features, labels=labels, weights=weights)
        data = RegressionData(features)
        labels, classes = data.convert_class_labels(labels)
        weights = data.convert_weights(weights)
        self._set_fields(data.features, labels, data.convert_l2(l2), weights, classes)

    def __call__(self, params: Any) -> Array:
        params = validation.convert_to_real("params", params)
        class_count = max(len(self.classes), 2)
        if self.labels.ndim == 1 and params.ndim == 2:  # The last classes may have no rows.
            class_count = max(class_count, params.shape[1])
        expected_shape = (self.features.shape[1], class_count)
        if params.shape != expected_shape:
            raise ValueError(
                f"params must have shape (columns, classes) = {expected_shape}, "
                f"got shape {params.shape}; the classes are {validation.format_value(self.classes)}"
            )
        return _evaluate(self, params)

    def _compute_row_losses(self, logits: Array) -> Array:
        if self.labels.ndim == 2:
            return compute_softmax_cross_entropy(logits, self.labels.astype(logits.dtype))
        class_count = logits.shape[1]
        one_hot = jax.nn.one_hot(self.labels, class_count, dtype=logits.dtype)
        row_losses = compute_softmax_cross_entropy(logits, one_hot)
        # Labels that were traced in `__init__` have not been compared with the class count.
        return validation.nan_unless(self.labels < class_count, row_losses)


@jit_with_auto_axes
def _evaluate(loss: _RegressionLoss, params: Array) -> Array:
    coefficients = params.astype(get_working_dtype(params, loss.l2))
    row_losses = loss._compute_row_losses(loss._compute_logits(coefficients))
    return loss._compute_objective(row_losses, coefficients).astype(params.dtype)


@jit_with_auto_axes
def _compute_curvature_bound(loss: _RegressionLoss) -> Array:
    operator = Partial(_RegressionLoss._build_bounding_hessian, loss)
    like = jnp.zeros(loss.features.shape[1], loss.l2.dtype)
    return extreme_eigenvalues(operator, like, (1,))[0]
