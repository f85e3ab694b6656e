"""Convolutions and matrix products, on floats and exactly on integer codes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.ops.arguments import Array
from jaxq.ops.arithmetic import align, perturbed
from jaxq.ops.windows import Window, taps_of

_EXACT_TERMS = 2**24 // 255**2  # how many products of 9-bit differences float32 sums without rounding
_MOST_UNROLLED = 49  # taps of a depthwise kernel, or inputs of a window, that are written out one by one


def conv(x: Array, kernel: Array, windows: tuple[Window, ...], groups: int = 1, precision: Any = None) -> Array:
    """Correlates `[N, *image, C]` with `[*taps, C / groups, O]`."""
    native = functools.partial(_native_conv, windows=windows, groups=groups, precision=precision)
    taps = math.prod(kernel.shape[:-2])
    if groups == 1:
        unrolls = taps == 1 or taps * x.shape[-1] <= _MOST_UNROLLED
    else:
        unrolls = groups == x.shape[-1] == kernel.shape[-1] and taps <= _MOST_UNROLLED
    if not unrolls or x.dtype != np.float32 or kernel.dtype != np.float32:
        return native(x, kernel)
    return lax.platform_dependent(x, kernel, cpu=functools.partial(_unrolled_conv, windows, groups), default=native)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _unrolled_conv(windows: tuple[Window, ...], groups: int, x: Array, kernel: Array) -> Array:
    """XLA's CPU convolution is slow where it has few channels to sum over: up to 50 times, for a depthwise one."""
    taps, weights = taps_of(x, windows, 1), kernel.reshape(-1, kernel.shape[-1])
    if groups > 1:
        return functools.reduce(jnp.add, (jnp.multiply(*align(tap, weight)) for tap, weight in zip(taps, weights)))
    rows = jnp.concatenate(taps, -1)
    return (rows.reshape(-1, len(weights)) @ weights).reshape(*rows.shape[:-1], kernel.shape[-1])


def _unrolled_conv_jvp(windows: tuple[Window, ...], groups: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Each half of the tangent in the form whose transpose is the fastest."""
    (x, kernel), (dx, dkernel) = primals, tangents
    unrolled = functools.partial(_unrolled_conv.fun, windows, groups)
    by_kernel = unrolled if groups == 1 else functools.partial(_native_conv, windows=windows, groups=groups)
    changes = [unrolled(dx, kernel)] if perturbed(dx) else []
    changes += [by_kernel(x, dkernel)] if perturbed(dkernel) else []
    return unrolled(x, kernel), functools.reduce(jnp.add, changes)


_unrolled_conv.defjvp(_unrolled_conv_jvp, symbolic_zeros=True)


def flax_conv(x: Array, kernel: Array, strides: Any, padding: Any, **options: Any) -> Array:
    """`lax.conv_general_dilated` as Flax's Conv calls it, through `conv` where that applies."""
    dilations, image = options["rhs_dilation"], x.shape[1:-1]
    if isinstance(padding, str):
        spans = [dilation * (taps - 1) + 1 for dilation, taps in zip(dilations, kernel.shape)]
        padding = lax.padtype_to_pads(image, spans, strides, padding)
    windows = tuple(map(Window, image, kernel.shape, strides, dilations, *zip(*padding)))
    unusual = options.get("out_sharding") is not None or options.get("preferred_element_type") is not None
    if unusual or max(options["lhs_dilation"]) > 1 or any(w.span > w.padded for w in windows):
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    return conv(x, kernel, windows, options["feature_group_count"], options["precision"])


def _native_conv(x: Array, kernel: Array, windows: tuple[Window, ...], groups: int, precision: Any = None) -> Array:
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
        precision=precision,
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
