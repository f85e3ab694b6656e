"""How each kind of layer is quantized. NNX's and Linen's layers have the same names, fields and hooks."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq import ops
from jaxq.errors import JaxqError
from jaxq.ops.arguments import Array
from jaxq.ops.arithmetic import multiply
from jaxq.qat import products
from jaxq.qat.scheme import Result, Scheme, scheme_for
from jaxq.qat.spec import Formats

Quantize = Callable[..., Result]  # (x, the least scale of each channel or None)


class Operand(NamedTuple):
    """One side of a product."""

    is_weight: bool
    shape: tuple[int, ...] | None  # a weight's; an activation's last axes, if they are known
    axes: tuple[int, ...]  # summed over, counted from the end


@dataclasses.dataclass(frozen=True)
class Site:
    """A layer, as far as quantizing it goes."""

    path: str
    operands: dict[str, Operand]
    has_bias: bool = False
    positions: tuple[int, ...] = ()  # of the operands, in a node of an imported graph

    def schemes(self, formats: Formats) -> dict[str, Scheme]:
        chosen = {name: formats.weights if o.is_weight else formats.activations for name, o in self.operands.items()}
        try:
            return {name: scheme_for(spec, *self.operands[name]) for name, spec in chosen.items() if spec}
        except JaxqError as error:
            raise JaxqError(f"layer {self.path!r}: {error}") from None

    def bias_bits(self, formats: Formats) -> int | None:
        """The width of the bias on the accumulator's grid, or None for a float bias."""
        if not self.has_bias or formats.bias is None:
            return None
        schemes = self.schemes(formats)
        x, w = schemes.get("input"), schemes.get("weight")
        has_grid = x and w and x.granularity == "tensor" and w.granularity != "block"
        if formats.bias == "auto":  # as integer runtimes need it
            return (
                32
                if has_grid
                and all(s.grid.bits == 8 and not s.grid.minifloat for s in schemes.values())
                and x
                and x.has_range
                else None
            )
        if not has_grid:
            raise JaxqError(
                f"layer {self.path!r}: a quantized bias needs one input scale, and weight scales not in blocks"
            )
        return formats.bias


def quantize_operands(
    quantizers: Mapping[str, Quantize], bias_bits: int | None, x: Any, w: Array, bias: Any, *, notes_steps: bool = False
) -> tuple[Any, ...]:
    inputs = quantizers["input"](x) if x is not None and "input" in quantizers else Result(x, None, {})
    least = None
    if on_grid := bias_bits and bias is not None and inputs.scale is not None:
        # The grid must reach the bias, even in a channel whose weights are all zero.
        least = lax.stop_gradient(abs(bias).astype(np.float32) / (inputs.scale * 2.0 ** ((bias_bits or 0) - 2)))
    weights = quantizers["weight"](w, least) if "weight" in quantizers else Result(w, None, {})
    if on_grid:
        scale = lax.stop_gradient(multiply(inputs.scale, weights.scale))
        bias = ops.int_quant(
            bias, scale.reshape(bias.shape if scale.size > 1 else ()), 0, bias_bits, clamp="straight_through"
        )
    if notes_steps:
        products.note_steps(inputs, weights)
    return inputs.values, weights.values, bias


def quantize_promoted(
    quantizers: Mapping[str, Quantize], bias_bits: int | None, arrays: Any, notes_steps: bool
) -> tuple[Any, ...]:
    """What a layer's `promote_dtype` gave: input, kernel and bias, or an embedding with or without a query."""
    if len(arrays) == 1:
        return quantize_operands(quantizers, None, None, arrays[0], None)[1:2]
    x, w, bias = (*arrays, None)[:3]
    return quantize_operands(quantizers, bias_bits, x, w, bias, notes_steps=notes_steps)[: len(arrays)]


def kernel_operands(kind: str, layer: Any, kernel: tuple[int, ...]) -> dict[str, Operand]:
    """The operands of a layer, given the shape of its kernel."""
    rank = len(kernel)
    if kind == "Embed":  # the input is that of `attend`
        return {"weight": Operand(True, kernel, (-1,)), "input": Operand(False, kernel[-1:], (-1,))}
    if kind == "Einsum":
        return _einsum_operands(layer.einsum_str, kernel)
    if kind in ("Conv", "ConvTranspose"):
        inputs = -1 if getattr(layer, "transpose_kernel", False) else -2
        channels = kernel[inputs] * getattr(layer, "feature_group_count", 1)
        spatial = range(-rank, -2)
        return {
            "input": Operand(False, (channels,), (*range(1 - rank, -1), -1)),
            "weight": Operand(True, kernel, (*spatial, inputs)),
        }
    axes = tuple(np.atleast_1d(getattr(layer, "axis", -1)).tolist())
    skipped = len(getattr(layer, "batch_axis", None) or getattr(layer, "batch_dims", ()))
    summed = range(skipped, skipped + len(axes))
    last_axes = kernel[summed[0] : summed[-1] + 1] if axes == tuple(range(-len(axes), 0)) else None
    return {
        "input": Operand(False, last_axes, axes),
        "weight": Operand(True, kernel, tuple(axis - rank for axis in summed)),
    }


def _einsum_operands(equation: str, kernel: tuple[int, ...]) -> dict[str, Operand]:
    terms, result = equation.replace(" ", "").split("->")

    def summed(term: str) -> tuple[int, ...]:
        before, _, after = term.rpartition("...")
        places = [*enumerate(before), *enumerate(after, -len(after))]
        return tuple(place for place, letter in places if letter not in result)

    left, right = terms.split(",")
    features = kernel[right.index(left[-1])] if left[-1] in right and "." not in right else None
    shape = (features,) if features and summed(left)[-1:] == (-1,) else None
    return {"input": Operand(False, shape, summed(left)), "weight": Operand(True, kernel, summed(right))}


def attention_operands(with_probabilities: bool) -> dict[str, Operand]:
    """Of `[..., length, heads, depth]`. Values are summed over their length."""
    axes = {"query": -1, "key": -1, "value": -3} | ({"probabilities": -1} if with_probabilities else {})
    return {name: Operand(False, None, (axis,)) for name, axis in axes.items()}


def attend(
    quantizers: Mapping[str, Quantize],
    attention: Callable[..., Array],
    weigh: Callable[..., Array],
    *arrays: Array,
    **options: Any,
) -> Array:
    """Attention on quantized operands. `weigh` is Flax's function for the probabilities."""
    query, key, value = (quantizers[name](x).values for name, x in zip(("query", "key", "value"), arrays))
    if "probabilities" not in quantizers:
        return attention(query, key, value, *arrays[3:], **options)
    probabilities = quantizers["probabilities"](weigh(query, key, *arrays[3:], **options)).values
    if value.shape[-2] != query.shape[-2]:
        value = jnp.repeat(value, query.shape[-2] // value.shape[-2], -2)
    return jnp.einsum("...hqk,...khd->...qhd", probabilities, value, precision=options.get("precision"))
