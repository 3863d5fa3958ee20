"""Conversion of group labels to indices, and of per-group results back to labels."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core import validation
from .._core.sharding import jit_with_auto_axes
from .._losses import tables


def validate_codes(groups: Any, group_count: int) -> Any:
    """Return int32 codes. A traced code that is out of range stays out of range."""
    tables.require_no_missing_values("groups", groups)
    codes = _convert_to_array(groups)
    if codes.size and codes.dtype.kind not in "biu":
        raise TypeError(
            "groups must be integer codes unless target is a mapping or a series, "
            f"got dtype {codes.dtype}"
        )
    if not tables.is_host_readable(codes):
        return jnp.clip(codes.astype(int), -1, group_count).astype(np.int32)
    host_codes = np.asarray(codes)
    message = f"groups must be codes from 0 to {group_count - 1}, one for each target"
    validation.require_all((host_codes >= 0) & (host_codes < group_count), host_codes, message)
    return codes.astype(np.int32)


def encode_labels(groups: Any, labels: list[Any]) -> Any:
    """The index in `labels` of each entry of `groups`, or -1 if it is traced and absent."""
    if isinstance(groups, jax.Array) or validation.is_traced(groups):
        return _encode_integer_labels(jnp.asarray(groups), labels)
    if tables.is_pandas(groups) and groups.ndim == 2:  # The labels of a `groupby` on many columns.
        groups = list(groups.itertuples(index=False, name=None))
    codes, distinct_labels = tables.factorize("groups", groups)
    indices = {label: index for index, label in enumerate(labels)}
    try:
        return np.array([indices[label] for label in distinct_labels], np.int32)[codes]
    except KeyError as error:
        raise ValueError(f"target has no rate for the group {error}") from None


def attach_labels(values: Array, template: Any) -> Any:
    """Label `values` like a mapping or a series. A series cannot hold tracers, and a dict can."""
    is_readable = tables.is_host_readable(values)
    if is_readable and not isinstance(template, Mapping):
        return type(template)(np.array(values), index=template.index, name="shift")
    entries = np.asarray(values) if is_readable else jnp.unstack(values)
    return dict(zip(template.keys(), entries, strict=True))


def _encode_integer_labels(groups: Array, labels: list[Any]) -> Array:
    """Encode on the device, so that `groups` may be traced or sharded."""
    if not all(isinstance(label, numbers.Integral) for label in labels):
        raise TypeError(
            "the labels of target must be integers if groups is a JAX array, "
            f"got {validation.format_value(labels)}"
        )
    if groups.dtype.kind not in "biu":
        raise TypeError(f"groups must be integer labels, got dtype {groups.dtype}")
    codes = _search_labels(jnp.asarray(list(map(int, labels))), groups)
    if tables.is_host_readable(codes):
        message = "groups must hold labels of target"
        validation.require_all(np.asarray(codes) >= 0, np.asarray(groups), message)
    return codes


@jit_with_auto_axes
def _search_labels(labels: Array, groups: Array) -> Array:
    groups, order = groups.astype(labels.dtype), jnp.argsort(labels)
    codes = order[jnp.searchsorted(labels[order], groups)]
    return jnp.where(labels[codes] == groups, codes, -1).astype(jnp.int32)


def _convert_to_array(groups: Any) -> Any:
    if isinstance(groups, jax.Array):
        return groups
    return jnp.asarray(groups) if validation.is_traced(groups) else np.asarray(groups)
