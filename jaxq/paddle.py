"""Paddle's pair of quantization operators."""

from jaxq.ops.paddle import dequantize_linear, quantize_linear

__all__ = ["dequantize_linear", "quantize_linear"]
