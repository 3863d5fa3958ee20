"""Whether a loss evaluates an exponential so far out that its tail is lost to rounding.

There a loss with no minimiser, such as a classifier's on separable data, is exactly flat in
floating point. Values and derivatives cannot tell it from a hinge, but the program can.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal, jaxprs_in_params

from .._core.dtypes import get_epsilon, is_floating
from .._core.jaxprs import iterate_equations
from .._core.objective import Loss

# For each primitive, the exponent `a` in the size `exp(-a)` of its tail at an argument.
_TAIL_EXPONENTS: dict[str, Callable[[Array], Array]] = {
    "exp": jnp.abs,
    "expm1": jnp.abs,
    "exp2": jnp.abs,
    "logistic": jnp.abs,
    "tanh": lambda x: 2 * jnp.abs(x),
    "erf": jnp.square,
    "erfc": jnp.square,
}
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}
_LINEAR_LAYERS = {"dot_general", "conv_general_dilated"}

# For a value: the indices of the flags of the exponentials that reach it with no layer between.
_Sources = frozenset[int]


class Saturation(NamedTuple):
    anywhere: Array
    in_head: Array  # After the last linear layer, as in a cross-entropy, and not in a hidden unit.


def detect_saturation(loss: Loss, point: Array) -> Saturation:
    """XLA merges this forward pass with that of a gradient at the same point."""
    # An algebraic tail, such as that of 1/x, underflows only where `point` is enormous.
    flags = [jnp.any(jnp.abs(point) > 1 / get_epsilon(point))]
    closed_jaxpr = jax.make_jaxpr(lambda x: loss(x))(point)
    _, (sources,) = _interpret(closed_jaxpr, [point], [frozenset()], flags)
    return Saturation(_combine(flags), _combine([flags[i] for i in sorted(sources | {0})]))


def has_exponentials(loss: Loss, point: Array) -> bool:
    equations = iterate_equations(jax.make_jaxpr(lambda x: loss(x))(point).jaxpr)
    return any(equation.primitive.name in _TAIL_EXPONENTS for equation in equations)


def _contains(equation: Any, names: Collection[str]) -> bool:
    nested = (y for x in jaxprs_in_params(equation.params) for y in iterate_equations(x))
    return any(x.primitive.name in names for x in (equation, *nested))


def _interpret(
    closed_jaxpr: Any, arguments: list[Any], argument_sources: list[_Sources], flags: list[Array]
) -> tuple[list[Any], list[_Sources]]:
    """Return the outputs and their sources, and append a flag for each exponential to `flags`."""
    jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    inputs = [*getattr(closed_jaxpr, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    sources = dict(zip(jaxpr.invars, argument_sources, strict=True))

    def read(atoms: list[Any]) -> tuple[list[Any], list[_Sources]]:
        variables = [None if isinstance(x, Literal) else x for x in atoms]
        return (
            [x.val if isinstance(x, Literal) else values[x] for x in atoms],
            [sources.get(x, frozenset()) for x in variables],
        )

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            outputs, output_sources = _interpret_equation(equation, *read(equation.invars), flags)
        values.update(zip(equation.outvars, outputs, strict=True))
        sources.update(zip(equation.outvars, output_sources, strict=True))
    return read(jaxpr.outvars)


def _interpret_equation(
    equation: Any, operands: list[Any], operand_sources: list[_Sources], flags: list[Array]
) -> tuple[list[Any], list[_Sources]]:
    primitive, options = equation.primitive, equation.params
    is_relevant = _contains(equation, _TAIL_EXPONENTS)
    if is_relevant and primitive.name in _CALLS:
        body = options.get("jaxpr", options.get("call_jaxpr"))
        return _interpret(body, operands, operand_sources, flags)

    sources: _Sources = frozenset().union(*operand_sources)
    if is_relevant and primitive.name == "scan":
        outputs, saturation = _interpret_scan(options, operands)
        flags += saturation
        return outputs, [sources | {len(flags) - 1}] * len(outputs)

    result = primitive.bind(*operands, **primitive.get_bind_params(options))
    outputs = result if primitive.multiple_results else [result]
    if primitive.name in _TAIL_EXPONENTS and is_floating(operands[0]):
        limit = -0.75 * math.log(get_epsilon(operands[0]))
        flags.append(jnp.any(_TAIL_EXPONENTS[primitive.name](operands[0]) > limit))
        sources |= {len(flags) - 1}
    return outputs, [frozenset() if _contains(equation, _LINEAR_LAYERS) else sources] * len(outputs)


def _interpret_scan(options: Any, operands: list[Any]) -> tuple[list[Any], Saturation]:
    constants, start, sequences = map(list, options["ft_in"].update(operands).unpack())

    def step(carry: list[Any], items: list[Any]) -> tuple[list[Any], Any]:
        inputs, flags = [*constants, *carry, *items], [jnp.array(False)]
        outputs, sources = _interpret(options["jaxpr"], inputs, [frozenset()] * len(inputs), flags)
        head_flags = [flags[i] for i in sorted({0}.union(*sources))]
        return outputs[: len(carry)], (outputs[len(carry) :], _combine(flags), _combine(head_flags))

    carry, (stacked, anywhere, in_head) = jax.lax.scan(
        step, start, sequences, length=options["length"], reverse=options["reverse"]
    )
    return [*carry, *stacked], Saturation(anywhere.any(), in_head.any())


def _combine(flags: list[Any]) -> Array:
    if jax.sharding.get_abstract_mesh().axis_names:  # The loss may have other axis types than here.
        flags = jax.sharding.reshard(flags, jax.sharding.PartitionSpec())
    return jnp.any(jnp.stack(flags))
