"""Convolutions and matrix products, on floats and exactly on integer codes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.ops.arguments import Array
from jaxq.ops.arithmetic import align
from jaxq.ops.windows import Window

_EXACT_TERMS = 2**24 // 255**2  # how many products of 9-bit differences float32 sums without rounding


def conv(x: Array, kernel: Array, windows: tuple[Window, ...], groups: int = 1) -> Array:
    """Correlates `[N, *image, C]` with `[*taps, C / groups, O]`."""
    spatial = tuple(range(1, x.ndim - 1))
    image_axes = (0, x.ndim - 1, *spatial)
    numbers = lax.ConvDimensionNumbers(image_axes, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), image_axes)
    return lax.conv_general_dilated(
        x,
        kernel,
        [w.stride for w in windows],
        [(w.begin, w.end) for w in windows],
        rhs_dilation=[w.dilation for w in windows],
        dimension_numbers=numbers,
        feature_group_count=groups,
    )


def integer_conv(x: Array, kernel: Array, windows: tuple[Window, ...], groups: int = 1) -> Array:
    """`conv` as int32, on floats that hold whole numbers from -255 to 255."""
    channels, step = kernel.shape[-2], _EXACT_TERMS // math.prod(kernel.shape[:-2])
    if channels <= step:
        return conv(x, kernel, windows, groups).astype(np.int32)
    if step == 0 or groups > 1:
        return conv(x.astype(np.int32), kernel.astype(np.int32), windows, groups)
    # Float kernels are much faster, and exact for a few channels at a time.
    parts = (slice(start, start + step) for start in range(0, channels, step))
    return sum(conv(x[..., part], kernel[..., part, :], windows).astype(np.int32) for part in parts)


def integer_matmul(a: Array, b: Array, a_zero_point: Array, b_zero_point: Array) -> Array:
    """`(a - a_zero_point) @ (b - b_zero_point)` as int32, for int8 or uint8 codes of rank 2 or more."""
    (a, a_zero_point), (b, b_zero_point) = _signed(a, a_zero_point), _signed(b, b_zero_point)
    product, a_sums, b_sums, a_zero_point, b_zero_point = align(
        jnp.matmul(a, b, preferred_element_type=np.int32),
        a.sum(-1, np.int32, keepdims=True),
        b.sum(-2, np.int32, keepdims=True),
        a_zero_point,
        b_zero_point,
    )
    return product - a_zero_point * b_sums - b_zero_point * (a_sums - a.shape[-1] * a_zero_point)


def _signed(codes: Array, zero_point: Array) -> tuple[Array, Array]:
    shift = 128 if codes.dtype == np.uint8 else 0
    return (codes.astype(np.int32) - shift).astype(np.int8), zero_point.astype(np.int32) - shift
