"""What the loss did over the last half of a run's budget.

That half has three parts. The loss decreases if every value in the last part lies below every
value in the first, so that small oscillations hide no progress and chaos fakes none.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.dtypes import get_epsilon

_FLAT_RANGE = 1e-6  # Relative to the loss.


class Trend(enum.IntEnum):
    """What the loss did over the last half of a run that used all its steps.

    A run that ended earlier has the trend of its status: `FLAT` if it converged or stalled,
    `OSCILLATING` in a cycle, and `INCREASING` if it diverged.

    Attributes:
        DECREASING: The run is slow, and more steps would lower the loss.
        OSCILLATING: The run is chaotic, or has reached the noise floor of its minibatches.
        FLAT: The loss changed by less than a millionth of its value.
        INCREASING: The run is blowing up, and has not overflowed yet.
    """

    DECREASING = 0
    OSCILLATING = 1
    FLAT = 2
    INCREASING = 3


class TrendWindow(NamedTuple):
    """The steps `max_steps - k * spacing`, for `k` up to `3 * interval_count`."""

    max_steps: Array
    spacing: Array
    interval_count: int  # In each part.

    def get_parts(self, step: Array) -> tuple[Array, Array]:
        """Whether `step` lies in the early part, and in the late one."""
        remaining, width = self.max_steps - step, self.spacing * self.interval_count
        return (2 * width <= remaining) & (remaining <= 3 * width), remaining <= width

    def get_next_sample_step(self, step: Array) -> Array:
        index = jnp.clip((self.max_steps - step - 1) // self.spacing, 0, 3 * self.interval_count)
        return self.max_steps - index * self.spacing


def make_trend_window(max_steps: Array, interval_count: int) -> TrendWindow:
    spacing = jnp.maximum(max_steps // (6 * interval_count), 1)
    return TrendWindow(max_steps, spacing, interval_count)


def init_loss_ranges(dtype: Any) -> Array:
    """The least loss and the negated greatest loss, in the early part and then the late one."""
    return jnp.full(4, jnp.inf, dtype)


def update_loss_ranges(ranges: Array, window: TrendWindow, step: Array, loss: Array) -> Array:
    """A NaN `loss` is ignored."""
    is_early, is_late = window.get_parts(step)
    index = jnp.arange(4)
    is_inside = jnp.where(index < 2, is_early, is_late)
    signed = jnp.where(index % 2 == 0, loss, -loss)
    return jnp.where(is_inside & (signed < ranges), signed, ranges)


def classify_trend(ranges: Array, initial_loss: Array, final_loss: Array) -> Array:
    # A short run has no early part.
    short = jnp.stack([initial_loss, -initial_loss, final_loss, -final_loss])
    early_min, early_max, late_min, late_max = jnp.where(jnp.isfinite(ranges[0]), ranges, short)
    early_max, late_max = -early_max, -late_max
    spread = jnp.maximum(early_max, late_max) - jnp.minimum(early_min, late_min)
    is_flat = spread <= max(_FLAT_RANGE, 8 * get_epsilon(ranges)) * jnp.abs(final_loss)
    return jnp.select(
        [is_flat, late_max < early_min, late_min > early_max],
        [jnp.int8(x) for x in (Trend.FLAT, Trend.DECREASING, Trend.INCREASING)],
        jnp.int8(Trend.OSCILLATING),
    )
