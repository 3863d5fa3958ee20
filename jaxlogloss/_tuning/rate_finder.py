"""The best and the largest stable learning rate for a budget of steps.

Very short runs find the scale. Rounds of full runs then widen the range until it holds both
answers, and split the intervals around them. All rounds share one compiled sweep.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from .._core.dtypes import PyTree, get_epsilon, get_float_limits
from .._core.objective import Loss
from .._core.tracing import is_inside_transformation
from .._core.validation import format_value, validate_callable, validate_count
from .._optimizers.gain import is_optax_transformation
from .._solver.solution import Solution
from .._sweep.api import sweep
from .._termination.status import Status
from .._termination.trend import Trend

_RUNS_PER_ROUND = 4
_ROUND_COUNT = 5
_MAX_ROUND_COUNT = 12  # For a search that has not bracketed its answers by then.
_PROBE_RATES = np.geomspace(1e-20, 1e14, 8 * _RUNS_PER_ROUND)
_FIRST_FACTORS = np.array([1 / 25, 1 / 5, 1, 5])  # Of the best rate among the probes.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LearningRateSearch:
    """What `find_learning_rate` returns. Print it for the answer in words.

    Attributes:
        best: The rate with the best final loss, or metric. Among rates that converge to that
            value, it is the fastest. It is NaN if no rate lowers the loss.
        largest_stable: The largest rate that lowered the loss, and did not end in a cycle or with
            a growing loss. It is NaN in the same case.
        runs: Every run of the whole budget, as a sweep over `learning_rate` in ascending order.
    """

    best: float
    largest_stable: float
    runs: Solution

    def __str__(self) -> str:
        runs, rates = self.runs, _get_rates(self.runs)
        tried = f"{rates.size} runs from {rates[0]:.2g} to {rates[-1]:.2g}"
        if math.isnan(self.best):
            return (
                f"No learning rate lowers the loss from {runs.initial_loss[0]:.6g} ({tried}). "
                "The start may be a minimum or a saddle, or the gradient may be zero or NaN."
            )
        best = runs[np.searchsorted(rates, self.best)]
        metric = "" if best.metrics is None else f", with a metric of {best.metrics:.4g}"
        unstable = rates[rates > self.largest_stable]
        boundary = f"{unstable[0]:.3g} is not" if unstable.size else "no larger one was tried"
        return (
            f"The best learning rate is {self.best:.3g}: in {best.steps:,} steps the loss goes "
            f"from {best.initial_loss:.4g} to {best.loss:.4g}{metric}.\n"
            f"The largest stable rate is {self.largest_stable:.3g}, and {boundary} ({tried})."
        )


def find_learning_rate(
    loss: Loss,
    params: PyTree,
    optimizer_factory: Callable[[Any], Any] = optax.sgd,
    *,
    steps: int,
    metric: Callable[[PyTree], Any] | None = None,
    maximize: bool = False,
) -> LearningRateSearch:
    """Find the best and the largest stable learning rate for `steps` steps, in about 20 runs.

    It needs no range, and the same arguments give the same answer. It cannot be traced.

    Args:
        loss: A function from `params` to a scalar, such as a `DatasetLoss`.
        params: The start of every run.
        optimizer_factory: A function from a traced learning rate to an Optax transformation.
        steps: The budget of each run.
        metric: A function from `params` to one number, such as a validation loss. If given, the
            best rate is the one that minimises it.
        maximize: Whether a higher `metric` is better, as for an accuracy.

    >>> import jax.numpy as jnp
    >>> search = find_learning_rate(lambda w: w[0] ** 2 + 9 * w[1] ** 2, jnp.ones(2), steps=20)
    >>> print(f"{search.best:.2f} {search.largest_stable:.2f}")
    0.10 0.11
    """
    if is_inside_transformation():
        raise TypeError("find_learning_rate needs concrete results: call it outside jit and vmap")
    if is_optax_transformation(optimizer_factory):
        raise TypeError(
            "optimizer_factory must be a function of the learning rate, got an optimizer: "
            "pass optax.adam, not optax.adam(1e-3)"
        )
    validate_callable("optimizer_factory", optimizer_factory)
    steps = validate_count("steps", steps, minimum=1)
    if metric is not None:
        validate_callable("metric", metric)
    elif maximize:
        raise ValueError("maximize=True needs a metric: the loss is always minimised")

    def build_problem(learning_rate: Any) -> tuple[Any, ...]:
        optimizer = optimizer_factory(learning_rate)
        if not is_optax_transformation(optimizer):
            got = format_value(optimizer)
            raise TypeError(f"optimizer_factory must return an Optax transformation, got {got}")
        return loss, params, optimizer

    def compute_metric(params: PyTree) -> Any:
        assert metric is not None
        value = metric(params)
        if not jax.tree_util.all_leaves([value]) or np.shape(value) != ():
            raise TypeError(f"metric must return one number, got {format_value(value)}")
        return value

    def run(rates: np.ndarray, max_steps: int) -> Solution:
        options: dict[str, Any] = {"max_steps": max_steps, "metrics": metric and compute_metric}
        # Any tolerance would end the runs of a problem with small parameters at their start.
        return sweep(build_problem, {"learning_rate": rates}, tol=0, keep_params=False, **options)

    probe_steps = max(1, steps // 40)
    probes = _merge([run(x, probe_steps) for x in _PROBE_RATES.reshape(-1, _RUNS_PER_ROUND)])
    is_useful = _has_lowered_loss(probes)
    center = (
        _PROBE_RATES[np.argmin(np.where(is_useful, probes.loss, np.inf))] if is_useful.any() else 1
    )
    runs = run(center * _FIRST_FACTORS, steps)
    for round_count in range(1, _MAX_ROUND_COUNT + 1):
        ranking = _rank_runs(runs, maximize)
        largest_stable = _find_largest_stable(runs, ranking)
        rates = _widen_range(runs, ranking, largest_stable)
        if round_count >= (_MAX_ROUND_COUNT if rates.size else _ROUND_COUNT):
            break
        if not (rates.size or ranking.size):
            break
        rates = rates if rates.size else _split_intervals(runs, ranking, largest_stable)
        runs = _merge([runs, run(rates, steps)])
    if not ranking.size:
        return LearningRateSearch(math.nan, math.nan, runs)
    rates = _get_rates(runs)
    return LearningRateSearch(float(rates[ranking[0]]), float(rates[largest_stable]), runs)


def _get_rates(runs: Solution) -> np.ndarray:
    assert runs.axes is not None
    return runs.axes["learning_rate"]


def _merge(parts: list[Solution]) -> Solution:
    merged = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
    return merged[np.argsort(_get_rates(merged))]


def _has_lowered_loss(runs: Solution) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        rounding = 4 * get_epsilon(runs.loss) * np.abs(runs.initial_loss)
        return (runs.status != Status.DIVERGED) & (runs.loss < runs.initial_loss - rounding)


def _rank_runs(runs: Solution, maximize: bool) -> np.ndarray:
    """The indices of the runs that lowered the loss, from the best to the worst."""
    scores = np.asarray(runs.loss if runs.metrics is None else runs.metrics, float)
    scores = -scores if maximize else scores
    indices = np.flatnonzero(_has_lowered_loss(runs) & np.isfinite(scores))
    if not indices.size:
        return indices
    # Runs that have come to rest at the best value differ only by rounding.
    best = scores[indices].min()
    scale = abs(best) if runs.metrics is not None else runs.initial_loss[0] - best
    is_tied = scores <= best + get_epsilon(runs.loss) ** 0.5 / 16 * scale
    scores = np.where(
        is_tied & np.isin(runs.status, [Status.CONVERGED, Status.STALLED]), -np.inf, scores
    )
    return indices[np.lexsort((runs.loss[indices], runs.steps[indices], scores[indices]))]


def _find_largest_stable(runs: Solution, ranking: np.ndarray) -> int:
    is_stable = (runs.status != Status.CYCLE) & (runs.trend != Trend.INCREASING)
    return max([*ranking[:1], *ranking[is_stable[ranking]]], default=-1)


def _widen_range(runs: Solution, ranking: np.ndarray, largest_stable: int) -> np.ndarray:
    """Rates beyond an end of the range that an answer lies at, or none."""
    rates = _get_rates(runs)
    # The spacing grows with the range, so that any scale is soon reached.
    factors = max(3, (rates[-1] / rates[0]) ** (1 / 6)) ** np.arange(1, _RUNS_PER_ROUND + 1)
    limit = get_float_limits(np.dtype(np.float32)).max ** 0.8
    candidates = []
    if (not ranking.size or ranking[0] == 0) and rates[0] / factors[-1] > 1 / limit:
        candidates.append(rates[0] / factors)
    if (not ranking.size or largest_stable == rates.size - 1) and rates[-1] * factors[-1] < limit:
        candidates.append(rates[-1] * factors)
    if len(candidates) == 2:
        candidates = [x[1::2] for x in candidates]
    return np.concatenate([np.zeros(0), *candidates])


def _split_intervals(runs: Solution, ranking: np.ndarray, largest_stable: int) -> np.ndarray:
    """New rates beside the best run, and beside its rivals and the boundary if those are coarse."""
    logarithms = np.log(_get_rates(runs))
    priorities = np.zeros(logarithms.size - 1)
    priorities[largest_stable : largest_stable + 1] = 0.5
    for index, priority in reversed(list(zip(ranking, [1, 0.4, 0.2], strict=False))):
        beside = slice(max(index - 1, 0), index + 1)
        priorities[beside] = np.maximum(priorities[beside], priority)
    counts = np.zeros(priorities.size, int)
    for _ in range(_RUNS_PER_ROUND):
        counts[np.argmax(priorities * np.diff(logarithms) / (counts + 1))] += 1
    intervals = zip(logarithms[:-1], logarithms[1:], counts, strict=True)
    parts = [np.linspace(low, high, count + 2)[1:-1] for low, high, count in intervals]
    return np.exp(np.concatenate(parts))
