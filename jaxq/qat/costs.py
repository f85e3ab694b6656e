"""Size and arithmetic cost of a quantized model, differentiable in learned bit widths."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core

from jaxq.errors import JaxqError
from jaxq.ops.arguments import Array
from jaxq.qat.quantizer import quantizers_of

# What may stand between a quantizer and the product that it feeds.
_KEEPS_THE_GRID = {
    *("reshape", "transpose", "broadcast_in_dim", "squeeze", "slice", "pad", "rev", "convert_element_type"),
    *("copy", "div", "mul", "concatenate", "gather"),
}


def model_size(model: nnx.Module) -> Array:
    """The bits in all quantized weights. Add a multiple of it to the loss to shrink learned bit widths."""
    weights = [q for q in quantizers_of(model).values() if q.scheme.is_weight]
    if not weights or any(q.size is None for q in weights):
        raise JaxqError("model_size needs quantized weights, and the shape of each")
    return sum(jnp.mean(jnp.float32(q.bits)) * float(q.size or 0) for q in weights)


def bit_operations(model: nnx.Module, *inputs: Any) -> Array:
    """The multiplications of one call, each times the bit widths of both its operands. Float counts as 32."""
    tagged, shapes = (
        nnx.clone(model),
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), inputs),
    )
    bits = {str(index): jnp.mean(jnp.float32(q.bits)) for index, q in enumerate(quantizers_of(model).values())}
    for tag, quantizer in zip(bits, quantizers_of(tagged).values()):
        quantizer.tag, quantizer.mode = tag, "train"
    graph, state = nnx.split(tagged)
    program = jax.make_jaxpr(lambda state, *inputs: nnx.merge(graph, state)(*inputs))(state, *shapes).jaxpr
    products = _products(program, [None] * len(program.invars), [])
    return sum((float(count) * bits.get(a, 32) * bits.get(b, 32) for count, a, b in products), jnp.float32(0))


def multiplications(equation: Any) -> int:
    left, right, result = (variable.aval.shape for variable in (*equation.invars, *equation.outvars))
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return math.prod(result) * math.prod(left[axis] for axis in numbers[0][0])
    # The zeros that a transposed convolution inserts cost nothing.
    return (
        math.prod(result) * math.prod(right) // right[numbers.rhs_spec[0]] // math.prod(equation.params["lhs_dilation"])
    )


def _products(program: Any, given: Sequence[Any], results: list[Any]) -> Iterator[tuple[int, Any, Any]]:
    """Each product's multiplications and its operands' tags. Appends the tags of the outputs to `results`."""
    tags = dict(zip(program.invars, given))

    def tags_of(variables: Any) -> list[Any]:
        return [None if isinstance(variable, core.Literal) else tags.get(variable) for variable in variables]

    for equation in program.eqns:
        name, operands, outputs = equation.primitive.name, tags_of(equation.invars), []
        if name == "name":
            outputs = [equation.params["name"]]
        elif name in ("dot_general", "conv_general_dilated"):
            yield multiplications(equation), operands[0], operands[1]
        elif name in _KEEPS_THE_GRID:
            outputs = operands[:1]
        elif inner := [None, *core.jaxprs_in_params(equation.params)][-1]:  # of branches by platform, the plain one
            for count, a, b in _products(inner, operands[len(operands) - len(inner.invars) :], outputs):
                yield count * equation.params.get("length", 1), a, b
        tags.update(zip(equation.outvars, outputs))
    results += tags_of(program.outvars)
