"""Inspecting traced programs, and comparing them by content."""

import hashlib
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from .dtypes import is_key

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_RULE_PARAMETERS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_LIBRARY_DIRECTORIES = (f"{Path(jax.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_HOISTED_OPERATIONS = {"add", "sub", "mul"}  # XLA gains nothing from a constant operand of these.
_MAX_HOISTED_LITERALS = 16  # Each is an argument, which costs a transfer in every call.

_nested_keys: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def iterate_equations(jaxpr: Any, platform: str | None = None) -> Iterator[Any]:
    """Nested equations too. A `platform` selects its branch of each `lax.platform_dependent`."""
    for equation in jaxpr.eqns:
        yield equation
        bodies = list(jaxprs_in_params(equation.params))
        if platform and (choices := equation.params.get("branches_platforms")):
            bodies = [
                next(x for x, y in zip(bodies, choices, strict=True) if not y or platform in y)
            ]
        for body in bodies:
            yield from iterate_equations(body, platform)


def has_user_derivative_rule(jaxpr: Any) -> bool:
    for equation in iterate_equations(jaxpr):
        if equation.primitive.name in _CUSTOM_RULES:
            source = equation.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
            if not source.startswith(_LIBRARY_DIRECTORIES):
                return True
    return False


def hoist_constants(closed_jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """Turn captured arrays, and Python floats in arithmetic, into leading arguments."""
    jaxpr = closed_jaxpr.jaxpr
    literals: dict[Hashable, tuple[Var, Any]] = {}

    def hoist(atom: Any) -> Any:
        aval = atom.aval
        if not isinstance(atom, Literal) or aval.shape or aval.dtype.kind != "f":
            return atom
        key = (aval, float(atom.val).hex())
        if key not in literals and len(literals) < _MAX_HOISTED_LITERALS:
            literals[key] = Var(aval), np.asarray(atom.val, aval.dtype)[()]
        return literals[key][0] if key in literals else atom

    equations = [
        x.replace(invars=list(map(hoist, x.invars)))
        if x.primitive.name in _HOISTED_OPERATIONS
        else x
        for x in jaxpr.eqns
    ]
    inputs = [*jaxpr.constvars, *(variable for variable, _ in literals.values()), *jaxpr.invars]
    debug_info = jaxpr.debug_info._replace(arg_names=None)
    constants = [*closed_jaxpr.consts, *(value for _, value in literals.values())]
    return Jaxpr([], inputs, jaxpr.outvars, equations, jaxpr.effects, debug_info), constants


def discharge_references(jaxpr: Jaxpr) -> Jaxpr:
    """The same function of arrays, with no `jax.Ref`, which a custom derivative cannot enclose."""
    variables = (y for x in iterate_equations(jaxpr) for y in x.invars) if jaxpr.effects else ()
    if not any(isinstance(variable.aval, jax.ref.AbstractRef) for variable in variables):
        return jaxpr
    from jax._src.state.discharge import discharge_state  # JAX has no public name for it.

    pure = discharge_state(jaxpr)
    return pure.replace(outvars=pure.outvars[: len(jaxpr.outvars)], debug_info=jaxpr.debug_info)


def compute_content_key(closed_jaxpr: Any) -> Hashable:
    """A value that is equal for two traces of the same computation.

    It identifies a custom derivative rule by the function that the rule belongs to.
    """
    jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    indices: dict[Any, int] = {}

    def define(variable: Any) -> Hashable:
        indices[variable] = len(indices)
        return variable.aval

    def read(atom: Any) -> Hashable:
        return (atom.aval, hash_array(atom.val)) if isinstance(atom, Literal) else indices[atom]

    def describe(equation: Any) -> Hashable:
        parameters = equation.params.items()
        return (
            equation.primitive,
            tuple((k, _freeze(v)) for k, v in parameters if k not in _RULE_PARAMETERS),
            tuple(map(read, equation.invars)),
            tuple(map(define, equation.outvars)),
            equation.primitive.name in _CUSTOM_RULES
            and equation.params["call_jaxpr"].jaxpr.debug_info.func_name,
        )

    return (
        tuple(map(hash_array, getattr(closed_jaxpr, "consts", ()))),
        tuple(map(define, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(describe, jaxpr.eqns)),
        tuple(map(read, jaxpr.outvars)),
    )


def hash_array(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return object()  # It has no fixed content, so it equals nothing.
    if isinstance(value, jax.Array) and is_key(value.dtype):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    content = array.tobytes() if array.nbytes <= 32 else hashlib.sha256(array.tobytes()).digest()
    return array.dtype.name, array.shape, content


class IdentityKey:
    """Makes an unhashable object a key, by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and self.value is other.value


def make_hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return IdentityKey(value)
    return type(value), value


def _freeze(parameter: Any) -> Hashable:
    if hasattr(parameter, "eqns"):
        if parameter not in _nested_keys:
            _nested_keys[parameter] = compute_content_key(parameter)
        return _nested_keys[parameter]
    if isinstance(parameter, tuple | list):
        return tuple(map(_freeze, parameter))
    return hash_array(parameter) if isinstance(parameter, np.ndarray) else make_hashable(parameter)
