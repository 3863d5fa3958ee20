"""How one job is timed and reported."""

import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

HEADER = """\
| Job | Cold | Warm | Peak MB | Peer | Its cold | Its warm | Speed-up |
|---|--:|--:|--:|---|--:|--:|--:|"""
_MAX_ROUNDS = 9
_TIME_BUDGET = 6  # Seconds, after which no new round starts.


class Job(NamedTuple):
    name: str
    build: Callable  # Returns our call, and then each `Peer`.
    arguments: tuple = ()
    float64: bool = False
    needs_accelerator: bool = False


class Peer(NamedTuple):
    name: str
    call: Callable
    agrees: float | None = 1e-3  # How closely its result must match ours, if it has the same.


def describe_hardware():
    device = jax.devices()[0]
    return (
        f"{device.device_kind}, {os.cpu_count()} cores, {platform.machine()}, "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )


def measure_job(job):
    if job.needs_accelerator and jax.default_backend() == "cpu":
        return ""
    jax.config.update("jax_enable_x64", job.float64)
    ours, *peers = job.build(*job.arguments)
    jax.jit(lambda x: x + 1)(1.0)  # The compiler's own start-up belongs to no contender.
    before = _get_peak_bytes()
    jax.clear_caches()
    cold, result = _time_call(ours)
    memory = (_get_peak_bytes() - before) / 1e6

    colds = [cold]
    for peer in peers:
        seconds, theirs = _time_call(peer.call)
        colds.append(seconds)
        if peer.agrees is not None:
            for pair in zip(jax.tree.leaves(result), jax.tree.leaves(theirs), strict=True):
                _assert_agreement(job.name, *map(np.asarray, pair), peer.agrees)
    warms = _measure_warm_times([ours, *(peer.call for peer in peers)])

    own = [job.name, _format_time(cold), _format_time(warms[0]), f"{memory:,.0f}"]
    rows = []
    for peer, cold, warm in zip(peers, colds[1:], warms[1:], strict=True):
        ratio = warm / warms[0]
        speed_up = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
        rows.append(
            [
                *([""] * 4 if rows else own),
                peer.name,
                _format_time(cold),
                _format_time(warm),
                speed_up,
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows or [own + [""] * 4])


def _assert_agreement(name, ours, theirs, tolerance):
    if ours.dtype == bool:  # Chaotic runs on a boundary depend on rounding.
        print(f"{name}: {np.sum(ours != theirs)} of {ours.size} runs differ", file=sys.stderr)
        assert np.mean(ours != theirs) <= tolerance
    else:
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name)


def _time_call(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def _measure_warm_times(calls):
    """The median of each. They take turns, so that a busy moment slows all alike."""
    times, deadline = [[] for _ in calls], time.perf_counter() + _TIME_BUDGET
    while len(times[0]) < _MAX_ROUNDS and time.perf_counter() < deadline:
        for call, own in zip(calls, times, strict=True):
            turn = []
            while sum(turn) < 0.03:
                turn.append(_time_call(call)[0])
            own.append(statistics.median(turn))
    return list(map(statistics.median, times))


def _get_peak_bytes():
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    unit = 1 if sys.platform == "darwin" else 1024
    return on_device + unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _format_time(seconds):
    unit, size = (
        ("s", 1) if seconds >= 0.9995 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    )
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"
