"""What a quantized Conv or Linear layer multiplies with, in place of the function from `lax`."""

import weakref
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxq.ops.arguments import Array
from jaxq.ops.convolution import Conv
from jaxq.ops.scaled import Dot, Steps, scaled_product
from jaxq.ops.windows import Window


class _Note(NamedTuple):
    x: Array
    steps: Steps
    small: bool


# Flax hands only arrays from the hook that quantizes to the one that multiplies. Their scales wait here, by the
# identity of the kernel and for as long as it lives.
_NOTES: dict[int, _Note] = {}


def note_steps(x: Array, kernel: Array, x_scale: Array, kernel_scale: Array, small: bool) -> None:
    per_output = kernel_scale.size == 1 or kernel_scale.shape[-1] == kernel_scale.size
    if x_scale.size == 1 and per_output:
        _NOTES[id(kernel)] = _Note(x, Steps(x_scale.reshape(()), kernel_scale.ravel()), small)
        weakref.finalize(kernel, _NOTES.pop, id(kernel), None)


def _steps_of(x: Array, kernel: Array) -> tuple[Steps | None, bool]:
    note = _NOTES.pop(id(kernel), None)
    return (note.steps, note.small) if note and note.x is x else (None, False)


def _is_usual(x: Array, kernel: Array, options: dict[str, Any]) -> bool:
    chosen = (options.get(name) for name in ("out_sharding", "preferred_element_type"))
    return x.dtype == kernel.dtype == np.float32 and all(choice is None for choice in chosen)


def conv(x: Array, kernel: Array, strides: Any, padding: Any, **options: Any) -> Array:
    """`lax.conv_general_dilated`, as Flax's Conv calls it."""
    dilations, image = options["rhs_dilation"], x.shape[1:-1]
    if isinstance(padding, str):
        spans = [dilation * (taps - 1) + 1 for dilation, taps in zip(dilations, kernel.shape)]
        padding = lax.padtype_to_pads(image, spans, strides, padding)
    windows = tuple(map(Window, image, kernel.shape, strides, dilations, *zip(*padding)))
    plain = max(options["lhs_dilation"]) == 1 and all(w.span <= w.padded and min(w.begin, w.end) >= 0 for w in windows)
    if not (plain and _is_usual(x, kernel, options)):
        options["precision"] = options["precision"] or "highest"
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    convolution = Conv(windows, options["feature_group_count"], options["precision"])
    if not convolution.is_tuned(x, kernel):
        return convolution.at(convolution.precision or "highest")(x, kernel)
    if convolution.precision is not None:
        return convolution(x, kernel)
    return scaled_product(convolution, x, kernel, *_steps_of(x, kernel))


def dot(x: Array, kernel: Array, axes: Any, precision: Any = None, **options: Any) -> Array:
    """`lax.dot_general`, as Flax's Linear calls it."""
    if precision is not None or axes != Dot.axes(x) or not _is_usual(x, kernel, options):
        return lax.dot_general(x, kernel, axes, precision or "highest", **options)
    return scaled_product(Dot(), x, kernel, *_steps_of(x, kernel))


_HOOKS: dict[str | None, Any] = {"Conv": ("conv_general_dilated", conv), "Linear": ("dot_general", dot)}


def settings(kind: str | None, layer: Any) -> dict[str, Any]:
    """The fields that make a layer's product exact, where the user has not set them.

    On a GPU or TPU, JAX's default precision would round quantized values off their grid.
    """
    field, ours = _HOOKS.get(kind, ("", None))
    if (
        field
        and getattr(layer, field) in (None, getattr(lax, field), ours)
        and getattr(layer, f"{field}_cls", None) is None
    ):
        return {field: ours}
    return {"precision": lax.Precision.HIGHEST} if getattr(layer, "precision", "absent") is None else {}
