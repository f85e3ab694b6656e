"""Float convolution of `[N, *image, C]` with `[*taps, C / groups, O]`.

Accelerators get XLA's own. On the CPU that is slow where it sums over few channels (50 times, for a depthwise
kernel) and in a kernel's gradient (100 times, inside a loop), so each geometry has its form here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.ops.adjoints import channel_sums, with_adjoint
from jaxq.ops.arguments import Array
from jaxq.ops.arithmetic import align, perturbed
from jaxq.ops.sharding import is_local
from jaxq.ops.windows import Window, pad_image, taps_of

_MOST_UNROLLED = 49  # taps of a kernel, or inputs of a window, that are written out one by one


class Conv(NamedTuple):
    """A convolution, as a function of the input and the kernel."""

    windows: tuple[Window, ...]
    groups: int = 1
    precision: Any = None
    outputs_first: bool = False  # whether the kernel is a transposed view of `[O, C / groups, *taps]`, as in ONNX

    def __call__(self, x: Array, kernel: Array) -> Array:
        if not (x.dtype == kernel.dtype == np.float32 and self.is_tuned(x, kernel)):
            return self.native(x, kernel)
        return _compiled(self.at(self.precision or ambient_precision()), x, kernel)

    def at(self, precision: Any) -> "Conv":
        return self._replace(precision=precision)

    @property
    def taps(self) -> int:
        return math.prod(w.taps for w in self.windows)

    def is_tuned(self, x: Array, kernel: Array) -> bool:
        dense_or_depthwise = self.groups == 1 or self.groups == x.shape[-1] == kernel.shape[-1]
        return dense_or_depthwise and self.taps <= _MOST_UNROLLED and 0 not in (*x.shape, *kernel.shape)

    def unrolls(self, x: Array) -> bool:
        return self.groups > 1 or self.taps == 1 or self.taps * x.shape[-1] <= _MOST_UNROLLED

    def has_few_rows(self, x: Array, kernel: Array) -> bool:
        """Whether laying out the windows costs less than transposing the kernel."""
        rows = x.shape[0] * math.prod(w.count for w in self.windows)
        return self.outputs_first and isinstance(rows, int) and rows <= kernel.shape[-1]

    def native(self, x: Array, kernel: Array, sum_type: Any = None) -> Array:
        image_axes = (0, x.ndim - 1, *range(1, x.ndim - 1))
        numbers = lax.ConvDimensionNumbers(image_axes, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), image_axes)
        return lax.conv_general_dilated(
            *(x, kernel, [w.stride for w in self.windows], [(w.begin, w.end) for w in self.windows]),
            rhs_dilation=[w.dilation for w in self.windows],
            dimension_numbers=numbers,
            feature_group_count=self.groups,
            precision=self.precision,
            preferred_element_type=sum_type,
        )

    def as_matmul(self, x: Array, kernel: Array, sum_type: Any = None) -> Array:
        """Lays out the windows as rows, in the order in which the kernel is stored if that is worth it."""
        as_stored = self.has_few_rows(x, kernel) or (self.outputs_first and self.taps == 1)
        rows, features, axes = x, kernel.shape[-1], list(enumerate(self.windows, 1))
        for axis, window in axes if as_stored else axes[::-1]:  # one axis at a time copies longer runs
            rows = (jnp.stack if as_stored else jnp.concatenate)(taps_of(rows, [window], axis), -1)
        matrix = stored_rows(kernel) if as_stored else kernel.reshape(-1, features)
        summed = ((1,), (int(as_stored),)), ((), ())
        y = lax.dot_general(rows.reshape(-1, kernel.size // features), matrix, summed, preferred_element_type=sum_type)
        return y.reshape(*rows.shape[: x.ndim - 1], features)

    def depthwise(self, x: Array, kernel: Array) -> Array:
        return _weighted_sum(taps_of(x, self.windows, 1), kernel.reshape(self.taps, -1))

    def by_platform(self, x: Array, kernel: Array) -> Array:
        if not (is_local(x) and (self.unrolls(x) or self.has_few_rows(x, kernel))):
            return self.native(x, kernel)
        unrolled = self.depthwise if self.groups > 1 else self.as_matmul
        return lax.platform_dependent(x, kernel, cpu=unrolled, default=self.native)

    def by_input(self, dx: Array, kernel: Array) -> Array:
        """The change of the result with the input."""
        if self.groups == 1 or any(min(w.stride, w.dilation) > 1 for w in self.windows):
            return self.by_platform(dx, kernel)
        return with_adjoint(self.by_platform, functools.partial(_depthwise_input_gradient, self.windows), dx, kernel)

    def by_kernel(self, dkernel: Array, x: Array) -> Array:
        """The change of the result with the kernel."""
        if self.groups == 1 and self.unrolls(x):
            return self.by_platform(x, dkernel)
        return with_adjoint(lambda dkernel, x: self.by_platform(x, dkernel), self.kernel_gradient, dkernel, x)

    def kernel_gradient(self, cotangent: Array, x: Array) -> Array:
        """A product for each tap. The loop keeps XLA from computing the operands anew, or storing them, for each."""
        windows, taps = self.windows, [w.taps for w in self.windows]
        padded = pad_image(x, windows, 1)
        reach = (len(x), *((w.count - 1) * w.stride + 1 for w in windows), x.shape[-1])

        def product(start: Array) -> Array:
            seen = lax.dynamic_slice(padded, list(start), reach, allow_negative_indices=False)
            seen = lax.slice(seen, [0] * x.ndim, reach, [1, *(w.stride for w in windows), 1]).astype(cotangent.dtype)
            if self.groups > 1:
                return channel_sums(seen * cotangent)
            return seen.reshape(-1, x.shape[-1]).T @ cotangent.reshape(-1, cotangent.shape[-1])

        starts = np.indices([1, *taps, 1]).reshape(x.ndim, -1).T * [0, *(w.dilation for w in windows), 0]
        return lax.map(product, starts.astype(np.int32)).reshape(*taps, -1, cotangent.shape[-1])


def ambient_precision() -> Any:
    """To be read at the call: rules for derivatives are traced later, outside `jax.default_matmul_precision`."""
    return jax.default_matmul_precision.value


def stored_rows(kernel: Array) -> Array:
    """A row for each output, in ONNX's order."""
    return jnp.moveaxis(kernel, (-1, -2), (0, 1)).reshape(kernel.shape[-1], -1)


def bilinear_tangent(changes: tuple[Callable[..., Array], ...], primals: Any, tangents: Any) -> Array:
    """Each of two `changes` takes one operand's tangent, and then the other operand."""
    terms = zip(changes, tangents, primals[1::-1])
    return functools.reduce(jnp.add, (change(tangent, other) for change, tangent, other in terms if perturbed(tangent)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tuned(conv: Conv, x: Array, kernel: Array) -> Array:
    return conv.by_platform(x, kernel)


def _tuned_jvp(conv: Conv, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _tuned(conv, *primals), bilinear_tangent((conv.by_input, conv.by_kernel), primals, tangents)


_tuned.defjvp(_tuned_jvp, symbolic_zeros=True)
_compiled = jax.jit(_tuned, static_argnums=0)


def _weighted_sum(taps: Any, weights: Any) -> Array:
    return functools.reduce(jnp.add, (jnp.multiply(*align(tap, weight)) for tap, weight in zip(taps, weights)))


def _depthwise_input_gradient(windows: tuple[Window, ...], cotangent: Array, kernel: Array) -> Array:
    """Each phase of the image, modulo the stride, is a convolution of the cotangent with some of the taps."""
    rank, rounds = len(windows), [-(-w.taps // w.stride) for w in windows]
    kernel = jnp.pad(kernel[..., 0, :], [*((0, -w.taps % w.stride) for w in windows), (0, 0)])
    kernel = kernel.reshape(*(size for n, w in zip(rounds, windows) for size in (n, w.stride)), -1)
    kernel = jnp.moveaxis(kernel, range(0, 2 * rank, 2), range(rank))
    weights = kernel.reshape(math.prod(rounds), *(size for w in windows for size in (1, w.stride)), -1)

    def backwards(taps: int, w: Window) -> Window:
        covered = -(-(w.begin + w.size) // w.stride)
        return Window(w.count, taps, 1, w.dilation, (taps - 1) * w.dilation - w.begin // w.stride, covered - w.count)

    taps = taps_of(cotangent, list(map(backwards, rounds, windows)), 1)
    phases = _weighted_sum((jnp.expand_dims(tap, range(2, 2 * rank + 1, 2)) for tap in reversed(taps)), weights)
    image = phases.reshape(len(phases), *(n * w.stride for n, w in zip(taps[0].shape[1:], windows)), -1)
    return image[:, *(slice(w.begin % w.stride, w.begin % w.stride + w.size) for w in windows)]
