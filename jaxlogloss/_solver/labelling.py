"""A solution as an `xarray.Dataset`."""

from typing import Any

import jax
import numpy as np

from .._core.dtypes import is_key
from .._termination.status import Status
from .._termination.trend import Trend


def convert_to_dataset(solution: Any) -> Any:
    try:
        import xarray
    except ImportError:
        raise ImportError(
            'to_xarray needs xarray: install the extra, as in pip install ".[xarray]"'
        ) from None

    fields = {name: value for name, value in vars(solution).items() if name != "axes"}
    history = fields.pop("history", None)
    arrays, history_arrays = _name_leaves(fields), {}
    if history is not None:
        history_arrays = _name_leaves(
            {"history": {"loss": history.loss, "metrics": history.metrics}}
        )

    reserved = {*arrays, *history_arrays, *(() if history is None else ["step"])}
    coordinates = {
        f"{name}_axis" if name in reserved else name: _get_labels(values)
        for name, values in (solution.axes or {}).items()
    }
    dimensions = list(coordinates) or [f"run_{i}" for i in range(np.ndim(solution.status))]

    def label(name: str, array: np.ndarray, leading: list[str]) -> Any:
        return [*leading, *(f"{name}_dim_{i}" for i in range(array.ndim - len(leading)))], array

    variables = {name: label(name, array, dimensions) for name, array in arrays.items()}
    variables |= {name: label(name, x, [*dimensions, "step"]) for name, x in history_arrays.items()}
    if history is not None:
        coordinates["step"] = np.asarray(history.step)[(0,) * len(dimensions)]
    dataset = xarray.Dataset(variables, coordinates)
    for name, codes in {"status": Status, "trend": Trend}.items():
        if name in dataset:  # The attributes of the CF conventions.
            meanings = " ".join(code.name for code in codes)
            dataset[name].attrs = {"flag_values": list(map(int, codes)), "flag_meanings": meanings}
    return dataset


def _name_leaves(tree: Any) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="_"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if hasattr(leaf, "dtype") and not is_key(leaf.dtype)
    }


def _get_labels(values: Any) -> np.ndarray:
    return np.arange(len(values)) if is_key(values.dtype) else np.asarray(values)
