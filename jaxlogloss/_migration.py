"""Pickles name a class by its module, and those of 0.1.0 name private modules that have moved."""

import sys

_MODULES_OF_FORMAT_1 = ("_descend", "_rate_search", "_solution", "_theory", "_track_sharpness")


def register_pickle_names(package_name: str) -> None:
    """Let public classes pickle under the package's name, and resolve their names in format 1."""
    package = sys.modules[package_name]
    for name in package.__all__:
        if isinstance(member := getattr(package, name), type):
            member.__module__ = package_name
    for name in _MODULES_OF_FORMAT_1:
        sys.modules[f"{package_name}.{name}"] = package
    # This one is still a module, and is now a subpackage.
    losses = sys.modules[f"{package_name}._losses"]
    vars(losses).update(
        {name: getattr(package, name) for name in ("LogLoss", "LogisticRegressionLoss")}
    )
