"""A rule for each JAX primitive: `rule(writer, the result's type, *operands, **parameters)`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx

from jaxq.errors import JaxqError
from jaxq.exporter.draft import collapsed
from jaxq.exporter.tensors import Constant, Tensor, Value, Writer

PRIMITIVES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Any], Any]:
    return lambda function: PRIMITIVES.update(dict.fromkeys(names, function)) or function


def typed(dtype: Any, shape: Sequence[Any]) -> Any:
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def number(value: float, like: Any) -> Constant:
    return Constant(np.array(value, like.dtype))


def as_tensor(writer: Writer, x: Value) -> Tensor:
    return x if isinstance(x, Tensor) else writer.given(writer.place(x), x.dtype, x.shape)


def _elementwise(op_type: str, writer: Writer, y: Any, *operands: Value, **_: Any) -> Tensor:
    return writer.elementwise(op_type, operands, y)


_SAME_NAME = (
    "abs neg sign floor ceil sqrt exp log tanh sin cos tan asin acos atan sinh cosh erf add sub mul div pow min"
)
_OTHER_NAME = {"logistic": "Sigmoid", "add_any": "Add", "eq": "Equal", "lt": "Less", "gt": "Greater"}
_OTHER_NAME |= {"le": "LessOrEqual", "ge": "GreaterOrEqual"}
for _name, _op_type in ({name: name.title() for name in _SAME_NAME.split()} | _OTHER_NAME).items():
    rule(_name)(functools.partial(_elementwise, _op_type))


def _logical(op_type: str, writer: Writer, y: Any, *operands: Value) -> Tensor:
    if y.dtype != bool:
        raise JaxqError("bitwise operations on integers have no ONNX form in jaxq")
    return writer.elementwise(op_type, operands, y)


def _formula(formula: Callable[..., Value], writer: Writer, y: Any, *operands: Value, **_: Any) -> Value:
    def node(op_type: str, *inputs: Any) -> Tensor:
        return writer.elementwise(op_type, [number(x, operands[0]) if np.isscalar(x) else x for x in inputs], y)  # type: ignore[arg-type]

    return formula(node, *operands)


_function: Any
for _name in ("and", "or", "xor", "not"):
    rule(_name)(functools.partial(_logical, _name.title()))
for _name, _function in {
    "ne": lambda node, a, b: node("Not", node("Equal", a, b)),
    "square": lambda node, x: node("Mul", x, x),
    "rsqrt": lambda node, x: node("Reciprocal", node("Sqrt", x)),
    "log1p": lambda node, x: node("Log", node("Add", x, 1)),
    "expm1": lambda node, x: node("Sub", node("Exp", x), 1),
    "exp2": lambda node, x: node("Pow", 2, x),
    "erfc": lambda node, x: node("Sub", 1, node("Erf", x)),
    "clamp": lambda node, low, x, high: node("Min", node("Max", x, low), high),
    "is_finite": lambda node, x: node("Not", node("Or", node("IsNaN", x), node("IsInf", x))),
}.items():
    rule(_name)(functools.partial(_formula, _function))


@rule("max")
def maximum(writer: Writer, y: Any, a: Value, b: Value) -> Tensor:
    for x, other in ((a, b), (b, a)):
        if isinstance(other, Constant) and not other.value.any() and y.dtype.kind == "f" and x.shape == y.shape:
            return writer.elementwise("Relu", [x], y)
    return writer.elementwise("Max", [a, b], y)


@rule("integer_pow")
def integer_pow(writer: Writer, result: Any, x: Value, *, y: int) -> Tensor:
    return writer.elementwise(*(("Mul", [x, x]) if y == 2 else ("Pow", [x, number(y, x)])), result)


@rule("round")
def round_(writer: Writer, y: Any, x: Value, *, rounding_method: Any) -> Tensor:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return writer.elementwise("Round", [x], y)

    def away_from_zero(node: Any, x: Value) -> Value:  # adding 0.5 first would itself round
        whole = node("Floor", size := node("Abs", x))
        return node("Mul", node("Add", whole, node("Floor", node("Mul", node("Sub", size, whole), 2))), node("Sign", x))

    return _formula(away_from_zero, writer, y, x)  # type: ignore[return-value]


@rule("select_n")
def select(writer: Writer, y: Any, which: Value, *cases: Value) -> Value:
    if which.dtype != bool:
        raise JaxqError("a selection by an integer has no ONNX form in jaxq")
    if isinstance(which, Constant) and collapsed(which.value).ndim == 0:
        return cases[int(which.value.flat[0])]
    return writer.elementwise("Where", [which, *cases[::-1]], y)


@rule("convert_element_type")
def cast(writer: Writer, y: Any, x: Value, **_: Any) -> Tensor:
    return writer.elementwise("Cast", [x], y, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(y.dtype)))


@rule("transpose")
def transpose(writer: Writer, y: Any, x: Value, *, permutation: Any) -> Tensor:
    return as_tensor(writer, x).view(permutation, y.shape)


@rule("broadcast_in_dim")
def broadcast(writer: Writer, y: Any, x: Value, *_: Any, broadcast_dimensions: Any, **__: Any) -> Tensor:
    sources = {axis: source for source, axis in enumerate(broadcast_dimensions)}
    return as_tensor(writer, x).view([sources.get(axis) for axis in range(len(y.shape))], y.shape)


@rule("reshape", "squeeze")
def reshape(writer: Writer, y: Any, x: Value, *_: Any, **params: Any) -> Tensor:
    x = as_tensor(writer, x)
    if "new_sizes" in params and params["dimensions"] is not None:
        x = x.view(params["dimensions"], tuple(x.shape[axis] for axis in params["dimensions"]))
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    if "new_sizes" not in params:
        return x.view([axis for axis in range(len(x.shape)) if axis not in params["dimensions"]], y.shape)
    if [x.shape[axis] for axis in kept] == [size for size in y.shape if size != 1]:
        return x.view([None if size == 1 else kept.pop(0) for size in y.shape], y.shape)
    return writer.given(writer.reshape(writer.place(x), y.dtype, y.shape), y.dtype, y.shape)


def slice_along(writer: Writer, x: Value, ranges: Mapping[int, tuple[Any, Any, int]], y: Any) -> Tensor:
    x = as_tensor(writer, x)
    ranges = {axis: bounds for axis, bounds in ranges.items() if bounds != (0, x.shape[axis], 1)}
    if not ranges:
        return x
    starts, ends, steps = map(writer.sizes, zip(*ranges.values()))
    return writer.node(
        "Slice", [writer.place(x, x.order), starts, ends, list(map(x.order.index, ranges)), steps], y, x.order
    )


@rule("slice")
def slice_(writer: Writer, y: Any, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Tensor:
    return slice_along(writer, x, dict(enumerate(zip(start_indices, limit_indices, strides or [1] * len(x.shape)))), y)


@rule("dynamic_slice")
def dynamic_slice(writer: Writer, y: Any, x: Value, *starts: Value, **_: Any) -> Tensor:
    ranges = {}
    for axis, (start, size, length) in enumerate(zip(starts, y.shape, x.shape)):
        if size != length:
            if not isinstance(start, Constant):
                raise JaxqError("a slice whose start depends on the input has no ONNX form in jaxq")
            first = min(max(int(start.value), 0), length - size)
            ranges[axis] = first, first + size, 1
    return slice_along(writer, x, ranges, y)


@rule("rev")
def reverse(writer: Writer, y: Any, x: Value, *, dimensions: Any) -> Tensor:
    return slice_along(writer, x, dict.fromkeys(dimensions, (-1, -(2**62), -1)), y)


@rule("split")
def split(writer: Writer, ys: Any, x: Value, *, sizes: Any, axis: int) -> list[Tensor]:
    ends = np.cumsum(sizes).tolist()
    return [slice_along(writer, x, {axis: (end - int(size), end, 1)}, y) for y, size, end in zip(ys, sizes, ends)]


@rule("unstack")
def unstack(writer: Writer, ys: Any, x: Value, *, axis: int) -> list[Tensor]:
    rows = [typed(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))] * len(ys)
    return [
        reshape(writer, ys[0], row, dimensions=[axis]) for row in split(writer, rows, x, sizes=[1] * len(ys), axis=axis)
    ]


@rule("concatenate")
def concatenate(writer: Writer, y: Any, *parts: Value, dimension: int) -> Tensor:
    order = next((x.order for x in parts if isinstance(x, Tensor)), tuple(range(len(y.shape))))
    return writer.node("Concat", [writer.place(x, order) for x in parts], y, order, axis=order.index(dimension))


@rule("stack")
def stack(writer: Writer, y: Any, *parts: Value, axis: int) -> Tensor:
    row, kept = (
        typed(y.dtype, (*y.shape[:axis], 1, *y.shape[axis + 1 :])),
        [a for a in range(len(y.shape)) if a != axis],
    )
    return concatenate(
        writer, y, *(broadcast(writer, row, x, broadcast_dimensions=kept) for x in parts), dimension=axis
    )


@rule("pad")
def pad(writer: Writer, y: Any, x: Value, fill: Value | None, *, padding_config: Any, mode: str = "constant") -> Tensor:
    if any(interior for _, _, interior in padding_config):
        raise JaxqError("padding between elements has no ONNX form in jaxq")
    x = as_tensor(writer, x)
    pads = [int(padding_config[axis][side]) for side in (0, 1) for axis in x.order]
    if not any(pads):
        return x
    return writer.node(
        "Pad", [writer.place(x, x.order), pads, *([writer.place(fill)] if fill else [])], y, x.order, mode=mode
    )


def _reduce(op_type: str, writer: Writer, y: Any, x: Value, *, axes: Any, **_: Any) -> Tensor:
    x = as_tensor(writer, x)
    stored = sorted(map(x.order.index, axes))
    kept = typed(
        np.int64 if op_type.startswith("Arg") else y.dtype, [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    )
    where: dict[str, Any] = {"axis": stored[0]} if op_type.startswith("Arg") else {"axes": stored}
    result = writer.node(op_type, [writer.place(x, x.order)], kept, x.order, keepdims=1, **where) if axes else x
    result = result.view([axis for axis in range(len(x.shape)) if axis not in axes], y.shape)
    return result if result.dtype == y.dtype else cast(writer, y, result)


for _name in ("sum", "max", "min", "prod"):
    rule(f"reduce_{_name}")(functools.partial(_reduce, f"Reduce{_name.title()}"))
for _name in ("max", "min"):
    rule(f"arg{_name}")(functools.partial(_reduce, f"Arg{_name.title()}"))


@rule("cumsum")
def cumsum(writer: Writer, y: Any, x: Value, *, axis: int, reverse: bool) -> Tensor:
    return writer.node("CumSum", [writer.place(x), np.array(axis)], y, reverse=int(reverse))


@rule("gather")
def gather(
    writer: Writer, y: Any, x: Value, indices: Value, *, dimension_numbers: Any, slice_sizes: Any, **_: Any
) -> Tensor:
    numbers, rank = dimension_numbers, len(x.shape)
    whole = all(
        size == (1 if axis in numbers.start_index_map else x.shape[axis]) for axis, size in enumerate(slice_sizes)
    )
    if (
        len(numbers.start_index_map) != 1
        or numbers.collapsed_slice_dims != numbers.start_index_map
        or not whole
        or numbers.operand_batching_dims
    ):
        raise JaxqError("only indexing along one axis has an ONNX form in jaxq")
    (axis,), others = numbers.start_index_map, list(numbers.offset_dims)
    indices = as_tensor(writer, indices).view(range(len(indices.shape) - 1), indices.shape[:-1])
    order = [*others[:axis], *(a for a in range(len(y.shape)) if a not in others), *others[axis : rank - 1]]
    return writer.node("Gather", [writer.place(x), writer.place(indices)], y, order, axis=axis)


@rule("dot_general")
def dot_general(writer: Writer, y: Any, a: Value, b: Value, *, dimension_numbers: Any, **_: Any) -> Tensor:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free, b_free = (
        [i for i in range(len(x.shape)) if i not in (*s, *n)]
        for x, s, n in ((a, a_summed, a_batch), (b, b_summed, b_batch))
    )
    if not isinstance(a, Tensor) and isinstance(b, Tensor):  # einsum may put the weights first
        swapped = [
            *range(len(a_batch)),
            *range(len(y.shape) - len(b_free), len(y.shape)),
            *range(len(a_batch), len(y.shape) - len(b_free)),
        ]
        numbers = (b_summed, a_summed), (b_batch, a_batch)
        result = dot_general(writer, typed(y.dtype, [y.shape[i] for i in swapped]), b, a, dimension_numbers=numbers)
        return result.view(np.argsort(swapped).tolist(), y.shape)

    def grouped(x: Value, groups: list[Sequence[int]]) -> tuple[str, list[Any]]:
        order, shape = (
            [axis for group in groups for axis in group],
            [math.prod(x.shape[axis] for axis in g) for g in groups],
        )
        x = x if x.dtype == y.dtype else cast(writer, typed(y.dtype, x.shape), x)
        if isinstance(x, Tensor):
            return writer.place(reshape(writer, typed(x.dtype, shape), x, new_sizes=shape, dimensions=order)), shape
        if order == list(range(len(x.shape))) and tuple(shape) == x.shape:
            return writer.place(x), shape
        arrange = lambda array: array.transpose(order).reshape(shape)  # noqa: E731
        return writer.place(Constant(arrange(x.value), x.label) if isinstance(x, Constant) else x.map(arrange)), shape

    rows = [a_free] if a_batch or not a_free else [[axis] for axis in a_free]
    left, shape = grouped(a, [*([axis] for axis in a_batch), *rows, a_summed])
    right, (*_sizes, columns) = grouped(b, [*([axis] for axis in b_batch), b_summed, b_free])
    product = writer.node("MatMul", [left, right], typed(y.dtype, [*shape[:-1], columns]))
    return reshape(writer, y, product, new_sizes=y.shape, dimensions=None)


@rule("conv_general_dilated")
def conv(
    writer: Writer,
    y: Any,
    x: Value,
    w: Value,
    *,
    dimension_numbers: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Tensor:
    x_order, w_order, y_order = dimension_numbers
    taps, groups = [w.shape[axis] for axis in w_order[2:]], feature_group_count
    options = {"kernel_shape": taps, "dilations": list(rhs_dilation), "group": groups}
    begins, ends = np.array(padding, int).T
    transposed = max(lhs_dilation) > 1
    if batch_group_count > 1 or (transposed and (max(window_strides) > 1 or isinstance(w, Tensor))):
        raise JaxqError("this convolution has no ONNX form in jaxq")
    if not transposed:
        if min(*begins, *ends) < 0:
            raise JaxqError("a convolution with negative padding has no ONNX form in jaxq")
        options |= {"strides": list(window_strides), "pads": [*begins.tolist(), *ends.tolist()]}
        return writer.node("Conv", [writer.place(x, x_order), writer.place(w, w_order)], y, y_order, **options)

    def arrange(kernel: np.ndarray) -> np.ndarray:
        kernel = np.flip(kernel.transpose(w_order), tuple(range(2, kernel.ndim)))
        return kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2).reshape(-1, len(kernel) // groups, *taps)

    kernel = Constant(arrange(w.value), w.label) if isinstance(w, Constant) else w.map(arrange)  # type: ignore[union-attr]
    crops = np.concatenate([(np.array(taps) - 1) * rhs_dilation - side for side in (begins, ends)])
    beyond, rank = np.maximum(-crops, 0).reshape(2, -1), len(taps)  # what no input reaches is zeros
    extra = np.minimum(beyond[1], np.array(lhs_dilation) - 1)
    beyond[1] -= extra
    options |= {"strides": list(lhs_dilation), "pads": np.maximum(crops, 0).tolist(), "output_padding": extra.tolist()}
    config = [(0, 0, 0) if (i := y_order.index(axis) - 2) < 0 else (*beyond[:, i], 0) for axis in range(rank + 2)]
    inner = typed(y.dtype, [size - int(sum(amounts)) for size, amounts in zip(y.shape, config)])
    result = writer.node("ConvTranspose", [writer.place(x, x_order), writer.place(kernel)], inner, y_order, **options)
    return pad(writer, y, result, None, padding_config=config)


def _pool(
    op_type: str,
    writer: Writer,
    y: Any,
    x: Value,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> Tensor:
    x = as_tensor(writer, x)
    still = [a for a in x.order if (window_dimensions[a], window_strides[a], *padding[a]) == (1, 1, 0, 0)]
    if len(still) < 2 or max(*base_dilation, *window_dilation) > 1:
        raise JaxqError("only pooling without dilation, over images with a batch and a channel axis, has an ONNX form")
    batch, channels = min(still), x.order[1] if x.order[1] in still and list(x.order) != sorted(x.order) else max(still)
    spatial = [axis for axis in x.order if axis not in (batch, channels)]
    order, taps = [batch, channels, *spatial], [window_dimensions[axis] for axis in spatial]
    options = {"kernel_shape": taps, "strides": [window_strides[axis] for axis in spatial]}
    options["pads"] = [int(padding[axis][side]) for side in (0, 1) for axis in spatial]
    if op_type == "MaxPool":
        return writer.node(op_type, [writer.place(x, order)], y, order, **options)
    mean = writer.node(op_type, [writer.place(x, order)], y, order, count_include_pad=1, **options)
    return writer.elementwise("Mul", [mean, number(math.prod(taps), y)], y)


rule("reduce_window_max")(functools.partial(_pool, "MaxPool"))
rule("reduce_window_sum")(functools.partial(_pool, "AveragePool"))
