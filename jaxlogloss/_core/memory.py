"""Refusing, before any work, a result that cannot fit in memory."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.custom_batching import custom_vmap

from .dtypes import PyTree

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_ALWAYS_FITS = 2**24  # Reading the limits would take longer than a job this small.


def count_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def get_host_memory_limit() -> int:
    """The smallest of the machine's memory and the limits of this process's control groups."""
    limits = [psutil.virtual_memory().total]
    groups = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for group in groups:
        path = Path(group.split(":", 2)[2].lstrip("/"))
        for directory in (path, *path.parents):
            version_2 = _CGROUP_ROOT / directory / "memory.max"
            version_1 = _CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes"
            texts = [file.read_text().strip() for file in (version_1, version_2) if file.exists()]
            limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def get_device_memory_limit() -> int:
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or get_host_memory_limit()


def require_memory(description: str, byte_count: int, *, on_device: bool = False) -> None:
    if byte_count <= _ALWAYS_FITS:
        return
    limit = get_device_memory_limit() if on_device else get_host_memory_limit()
    if byte_count > limit:
        raise ValueError(
            f"{description} needs {byte_count / 1e9:,.1f} GB, "
            f"and the memory limit is {limit / 1e9:,.1f} GB"
        )


def require_memory_per_problem(description: str, byte_count: int, inputs: PyTree) -> None:
    """Like `require_memory` on the device, for each member of any `vmap` over `inputs`."""
    require_memory(description, byte_count, on_device=True)

    @custom_vmap
    def check(*leaves: Any) -> Any:
        return jnp.zeros(())

    @check.def_vmap
    def check_batch(batch_size: int, _: Any, *leaves: Any) -> Any:
        batch_description = f"{description}, for each of {batch_size:,} problems,"
        require_memory_per_problem(batch_description, batch_size * byte_count, leaves)
        return jnp.zeros(()), False

    tracers = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.core.Tracer)]
    if tracers:
        check(*jax.lax.stop_gradient(tracers))
