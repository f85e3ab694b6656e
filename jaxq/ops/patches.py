"""Unfold and its transpose, Col2Im, in any number of dimensions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.errors import JaxqError
from jaxq.ops import arguments
from jaxq.ops.arguments import Array, Ints
from jaxq.ops.kernel import kernel
from jaxq.ops.linear import dequantize_linear, quantize_linear
from jaxq.ops.padding import fill_value, pad_constant
from jaxq.ops.windows import Window, windows_of


def unfold(
    x: Array,
    kernel_shape: Ints,
    *,
    strides: Ints = 1,
    pads: Ints = 0,
    dilations: Ints = 1,
    pad_value: Array = 0,
) -> jax.Array:
    """Lays out the sliding windows of an image as columns: `[N, C, *image]` to `[N, C * K, L]`.

    Axis 1 of the result runs over channels and then over the K positions in the kernel. Axis 2 runs over
    the L windows in row-major order.

    Args:
        x: The images.
        kernel_shape: The window's size. Here and below, one number stands for all axes.
        strides: The step between windows.
        pads: The padding at the beginning of each image axis, then that at the end of each.
        dilations: The step between a window's elements.
        pad_value: What the padding holds.

    >>> unfold(jnp.array([[[[1, 2, 3], [4, 5, 6]]]]), (2, 2)).tolist()
    [[[1, 2], [2, 3], [4, 5], [5, 6]]]
    """
    x = arguments.as_array("x", x)
    if x.ndim < 3:
        raise JaxqError(f"x must have shape [N, C, *image], not {x.shape}")
    windows = windows_of(x.shape[2:], kernel_shape, strides, pads, dilations)
    return _unfold(x, fill_value("pad_value", pad_value, x.dtype), windows=windows)


@kernel
def _unfold(x: Array, fill: Array, *, windows: tuple[Window, ...]) -> Array:
    batch, channels = x.shape[:2]
    x = pad_constant(x, fill, ((0, 0), (0, 0), *((w.begin, w.end) for w in windows)))
    for done, w in enumerate(reversed(windows), 1):
        starts = range(0, w.span, w.dilation)
        taps = [lax.slice_in_dim(x, i, i + (w.count - 1) * w.stride + 1, w.stride, x.ndim - done) for i in starts]
        x = jnp.stack(taps, 2)
    return x.reshape(batch, channels * math.prod(w.taps for w in windows), math.prod(w.count for w in windows))


def col2im(
    x: Array, image_shape: Ints, block_shape: Ints, *, strides: Ints = 1, pads: Ints = 0, dilations: Ints = 1
) -> jax.Array:
    """Sums columns back into an image: `[N, C * K, L]` to `[N, C, *image_shape]`.

    This is the transpose of `unfold` with `kernel_shape=block_shape`, and so its gradient. Overlaps add
    up, and what falls in the padding is dropped.

    >>> col2im(jnp.ones((1, 4, 2), int), (2, 3), (2, 2)).tolist()
    [[[[1, 2, 1], [1, 2, 1]]]]
    """
    x = arguments.as_array("x", x)
    image = arguments.integers("image_shape", image_shape, minimum=1)
    if x.ndim != 3 or not image:
        raise JaxqError(f"x must have shape [N, C * K, L] and image_shape an entry, not {x.shape} and {image}")
    windows = windows_of(image, block_shape, strides, pads, dilations, "block_shape")
    taps, count = math.prod(w.taps for w in windows), math.prod(w.count for w in windows)
    block = "x".join(str(w.taps) for w in windows)
    if x.shape[1] % taps:
        raise JaxqError(f"the input has {x.shape[1]} rows, which is no multiple of the block_shape {block}")
    if x.shape[2] != count:
        size = "x".join(map(str, image))
        raise JaxqError(f"the input has {x.shape[2]} blocks, but a {size} image with {block} blocks has {count}")
    return _col2im(x, windows=windows)


@kernel
def _col2im(columns: Array, *, windows: tuple[Window, ...]) -> Array:
    taps = [w.taps for w in windows]
    x = columns.reshape(len(columns), columns.shape[1] // math.prod(taps), *taps, *(w.count for w in windows))
    if arguments.is_float(x.dtype) and x.dtype.itemsize < 4:
        x = x.astype(jnp.float32)
    for done, w in enumerate(windows):
        total = None
        for tap, piece in enumerate(jnp.unstack(x, axis=2)):
            begin = tap * w.dilation - w.begin
            config = [(0, 0, 0)] * piece.ndim
            config[done - len(windows)] = (begin, w.size - begin - (w.count - 1) * w.stride - 1, w.stride - 1)
            placed = lax.pad(piece, jnp.zeros((), x.dtype), config)
            total = placed if total is None else total + placed
        x = total
    return x.astype(columns.dtype)


def quantized_unfold(
    codes: Array,
    zero_point: Array,
    kernel_shape: Ints,
    *,
    strides: Ints = 1,
    pads: Ints = 0,
    dilations: Ints = 1,
    scale: Array | None = None,
    out_scale: Array | None = None,
    out_zero_point: Array | None = None,
    dtype: Any = None,
) -> jax.Array:
    """`unfold` on integer codes. The padding holds `zero_point`, the code of 0.

    Given `scale` and `out_scale`, the patches are requantized as by `dequantize_linear` and then
    `quantize_linear`, with `out_zero_point` (0 by default) and `dtype`. The type is by default that of
    `out_zero_point`, else that of `codes`.

    >>> codes = jnp.array([[[10, 20]]], jnp.uint8)
    >>> quantized_unfold(codes, 8, 2, pads=(1, 0)).tolist()
    [[[8, 10], [10, 20]]]
    >>> quantized_unfold(codes, 8, 2, pads=(1, 0), scale=1.0, out_scale=2.0).tolist()
    [[[0, 1], [1, 6]]]
    """
    codes = arguments.as_array("codes", codes)
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise JaxqError(f"codes must be integers, not {codes.dtype}; use unfold for floats")
    fill = fill_value("zero_point", zero_point, codes.dtype)
    if any(option is not None for option in (scale, out_scale, out_zero_point, dtype)):
        if scale is None or out_scale is None:
            raise JaxqError("requantizing needs both scale and out_scale")
        out_scale = fill_value("out_scale", arguments.scale_of("out_scale", out_scale), jnp.dtype("float32"))
        if dtype is None and not hasattr(out_zero_point, "dtype"):
            dtype = codes.dtype
        # Requantizing commutes with unfolding, and there are fewer values before.
        codes = quantize_linear(dequantize_linear(codes, scale, fill), out_scale, out_zero_point, dtype=dtype)
        fill = 0 if out_zero_point is None else out_zero_point
    return unfold(codes, kernel_shape, strides=strides, pads=pads, dilations=dilations, pad_value=fill)
