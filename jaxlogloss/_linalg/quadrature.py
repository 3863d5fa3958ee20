"""Lanczos quadrature: the spectrum as seen from one start vector (Golub and Welsch, 1969).

It needs no reorthogonalization, since the copies of a repeated node share that node's weight.
"""

import jax.numpy as jnp
from jax import Array

from .._core.control_flow import fori_loop
from .conjugate_gradient import Matvec
from .dense import decompose_symmetric
from .lanczos import init_lanczos, step_lanczos
from .tridiagonal import Tridiagonal


def tridiagonalize(matvec: Matvec, start: Array, step_count: int) -> Tridiagonal:
    return fori_loop(
        step_count,
        lambda _, state: step_lanczos(state, matvec(state.vector)),
        init_lanczos(start, step_count),
    ).matrix


def compute_quadrature(matrix: Tridiagonal) -> tuple[Array, Array]:
    """The ascending nodes, and eigenvectors as columns, whose first row squared is the weights."""
    # Rows after a breakdown have no weight. This keeps their nodes inside the spectrum.
    is_padding = jnp.cumsum(jnp.pad(matrix.off_diagonal[:-1] == 0, (1, 0))) > 0
    diagonal = jnp.where(is_padding, matrix.diagonal[0], matrix.diagonal)
    return decompose_symmetric(matrix._replace(diagonal=diagonal).to_dense(diagonal.size))
