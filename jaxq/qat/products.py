"""What a quantized Conv or Linear layer multiplies with, in place of the function from `lax`."""

import contextvars
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxq.ops.arguments import Array
from jaxq.ops.convolution import Conv
from jaxq.ops.scaled import Dot, Steps, scaled_product
from jaxq.ops.windows import Window
from jaxq.qat.scheme import Result


class _Note(NamedTuple):
    x: Array
    kernel: Array
    steps: Steps
    small: bool


# Flax hands only arrays from the hook that quantizes to the one that multiplies next. The scales wait here.
_NOTE: contextvars.ContextVar[_Note | None] = contextvars.ContextVar("scales", default=None)


def note_steps(x: Result, kernel: Result) -> None:
    """Tells the product that follows on what grids its operands lie, if their scales can be applied after it."""
    if x.scale is None or kernel.scale is None or not (x.code_bits and kernel.code_bits):
        return
    if x.scale.size == 1 and kernel.scale.size in (1, *kernel.scale.shape[-1:]):
        steps = Steps(x.scale.reshape(()), kernel.scale.ravel())
        _NOTE.set(_Note(x.values, kernel.values, steps, small=max(x.code_bits, kernel.code_bits) < 8))


def _steps_of(x: Array, kernel: Array) -> tuple[Steps | None, bool]:
    note = _NOTE.get()
    _NOTE.set(None)
    return (note.steps, note.small) if note and note.x is x and note.kernel is kernel else (None, False)


def _is_usual(x: Array, kernel: Array, options: dict[str, Any]) -> bool:
    chosen = (options.get(name) for name in ("out_sharding", "preferred_element_type"))
    return x.dtype == kernel.dtype == np.float32 and all(choice is None for choice in chosen)


def conv(x: Array, kernel: Array, strides: Any, padding: Any, **options: Any) -> Array:
    """`lax.conv_general_dilated`, as Flax's Conv calls it."""
    steps, dilations, image = _steps_of(x, kernel), options["rhs_dilation"], x.shape[1:-1]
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
    return scaled_product(convolution, x, kernel, *steps)


def dot(x: Array, kernel: Array, axes: Any, precision: Any = None, **options: Any) -> Array:
    """`lax.dot_general`, as Flax's Linear calls it."""
    steps = _steps_of(x, kernel)
    if precision is not None or axes != Dot.axes(x) or not _is_usual(x, kernel, options):
        return lax.dot_general(x, kernel, axes, precision or "highest", **options)
    return scaled_product(Dot(), x, kernel, *steps)


_HOOKS: dict[str | None, Any] = {"Conv": ("conv_general_dilated", conv), "Linear": ("dot_general", dot)}


def takes_steps(fields: dict[str, Any]) -> bool:
    """Whether these `settings` make a layer multiply here."""
    return conv in fields.values() or dot in fields.values()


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
