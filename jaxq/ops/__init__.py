"""Pure JAX functions. Every formula of jaxq lives here, once."""

from jaxq.ops.integer import bipolar_quant, int_quant, trunc
from jaxq.ops.linear import dequantize_linear, quantize_linear
from jaxq.ops.minifloat import float_quant
from jaxq.ops.openvino import fake_quantize
from jaxq.ops.padding import pad
from jaxq.ops.patches import col2im, quantized_unfold, unfold
from jaxq.ops.thresholds import multi_threshold

quant = int_quant  # QONNX has both names

__all__ = [
    "bipolar_quant",
    "col2im",
    "dequantize_linear",
    "fake_quantize",
    "float_quant",
    "int_quant",
    "multi_threshold",
    "pad",
    "quant",
    "quantize_linear",
    "quantized_unfold",
    "trunc",
    "unfold",
]
