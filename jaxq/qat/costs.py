"""Size and arithmetic cost of a quantized model, differentiable in learned bit widths."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq.errors import JaxqError
from jaxq.ops.arguments import Array
from jaxq.ops.kernel import Call
from jaxq.qat.functional import functional
from jaxq.qat.quantizer import quantizers_of
from jaxq.qat.tracing import Origin, ProductFinder


def model_size(model: nnx.Module) -> Array:
    """The bits in all quantized weights. Add a multiple of it to the loss to shrink learned bit widths."""
    weights = [q for q in quantizers_of(model).values() if q.scheme.is_weight]
    if not weights or any(q.size is None for q in weights):
        raise JaxqError("model_size needs quantized weights, and the shape of each")
    return sum(jnp.mean(jnp.float32(q.bits)) * float(q.size or 0) for q in weights)


def bit_operations(model: Any, *example_inputs: Any, variables: Any = None) -> Array:
    """The multiplications of one call, each times the bit widths of both its operands. Float counts as 32.

    Only the shapes and types of `example_inputs` count. A Linen model needs its `variables`.
    """
    function, state = functional(model, variables, guess_ranges=True)

    def bits(origin: Origin) -> Array:
        return 32.0 if origin.grid is None else origin.grid

    @jax.jit  # which drops all that the widths do not depend on
    def count(state: Any) -> Array:
        (finder := ProductFinder(width_of)).trace(function, state, jax.tree.map(jnp.zeros_like, example_inputs))
        costs = (
            float(p.multiplications * math.prod(p.scans)) * jnp.mean(bits(p.operands[0]) * bits(p.operands[1]))
            for p in finder.products
        )
        return sum(costs, jnp.float32(0))

    return count(state)


def width_of(call: Call, operands: list[Array], _result: Array = None) -> Array:
    """The bit width of a quantizer kernel's codes."""
    if call.kernel == "bipolar_quant":
        return jnp.float32(1)
    return jnp.mean(jnp.float32(operands[3] if call.kernel == "int_quant" else 1 + operands[2] + operands[3]))
