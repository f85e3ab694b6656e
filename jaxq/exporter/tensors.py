"""What stands for a jaxpr's values during export.

Transposes, broadcasts and axes of size 1 are only noted, and written when a node needs them. So an NHWC
network becomes NCHW nodes with one Transpose at its edge.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxq.errors import JaxqError
from jaxq.exporter.draft import Draft, Shape, collapsed
from jaxq.importer.registry import QONNX


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    value: np.ndarray
    label: str = ""  # the path of the variable that it comes from
    recipe: tuple[str, tuple["Constant", ...]] | None = None  # the primitive and operands that made it

    shape = property(lambda self: self.value.shape)
    dtype = property(lambda self: self.value.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A quantizer on constants. Rearranging it rearranges them, so that the node ends up next to its reader."""

    op_type: str
    operands: dict[str, np.ndarray]  # all of one shape, the values first
    attributes: dict[str, Any]
    label: str

    shape = property(lambda self: next(iter(self.operands.values())).shape)
    dtype = np.dtype(np.float32)

    def map(self, rearrange: Callable[[np.ndarray], Any]) -> "Quantized":
        return dataclasses.replace(self, operands={name: np.asarray(rearrange(x)) for name, x in self.operands.items()})


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: np.dtype[Any]
    stored: Shape  # the ONNX tensor's shape
    axes: tuple[int | None, ...]  # for each of the value's axes, the stored one, or None where it is broadcast
    shape: Shape

    @property
    def order(self) -> tuple[int, ...]:
        """The order of the value's axes that takes no Transpose."""
        real = iter(sorted((i for i, axis in enumerate(self.axes) if axis is not None), key=self.axes.__getitem__))  # type: ignore[arg-type]
        return tuple(i if axis is None else next(real) for i, axis in enumerate(self.axes))

    def view(self, axes: Sequence[int | None], shape: Shape) -> "Tensor":
        """Another arrangement: axis i is this value's `axes[i]`, or new. Those left out have size 1."""
        kept = (None if a is None or self.shape[a] != n else self.axes[a] for a, n in zip(axes, shape))
        return dataclasses.replace(self, axes=tuple(kept), shape=tuple(shape))


Value = Constant | Quantized | Tensor


def scope_of(label: str) -> str:
    return label.rpartition("/")[0]


class Writer:
    """Turns values into the draft's tensors."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.origins: dict[str, Constant] = {}  # of the draft's constants
        self._symbols: dict[str, tuple[str, int]] = {}
        self._written: dict[Any, tuple[Value, str]] = {}

    def given(self, name: str, dtype: Any, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
        """An existing ONNX tensor, which holds the value's axes in `order`."""
        tensor = _stored(name, dtype, shape, range(len(shape)) if order is None else order)
        self.draft.types[name] = tensor.dtype, tensor.stored
        for axis, size in enumerate(tensor.stored):
            if not isinstance(size, int):
                self._symbols.setdefault(str(size), (name, axis))
        return tensor

    def node(
        self, op_type: str, inputs: Sequence[Any], result: Any, order: Sequence[int] | None = None, **attributes: Any
    ) -> Tensor:
        """Adds a node, whose output holds the axes of `result` (anything with a dtype and a shape) in `order`."""
        tensor = _stored("", result.dtype, result.shape, range(len(result.shape)) if order is None else order)
        return dataclasses.replace(
            tensor, name=self.draft.add(op_type, inputs, (tensor.dtype, tensor.stored), **attributes)
        )

    def place(self, x: Value, order: Sequence[int] | None = None, full: bool = True) -> str:
        """The name of a tensor with the axes of `x` in `order`. Unless `full`, it need only broadcast to that."""
        order = tuple(range(len(x.shape)) if order is None else order)
        identity = (x.name, x.axes, x.shape) if isinstance(x, Tensor) else id(x)
        if (key := (identity, order, full)) not in self._written:
            write: Any = {Constant: self._constant, Quantized: self._quantized, Tensor: self._tensor}[type(x)]
            self._written[key] = x, write(x, order, full)
        return self._written[key][1]

    def _constant(self, x: Constant, order: tuple[int, ...], full: bool) -> str:
        value = x.value.transpose(order)
        if not full:
            # A parameter keeps its size even while its entries are equal, so that it trains when imported again.
            value = (
                value[tuple(slice(None if stride else 1) for stride in value.strides)] if x.label else collapsed(value)
            )
            value = _without_leading_ones(value)
        name = self.draft.names.fresh(x.label or f"{self.draft.scope}/constant".lstrip("/"))
        self.draft.constants[name], self.origins[name] = np.array(value), x
        return name

    def _quantized(self, x: Quantized, order: tuple[int, ...], full: bool) -> str:
        draft, scope = self.draft, self.draft.scope
        (_, values), *parameters = x.map(lambda array: array.transpose(order)).operands.items()
        trim = np.asarray if full else _without_leading_ones
        draft.scope = x.label or scope
        inputs = [draft.constant(trim(values), "values", np.float32)]
        inputs += [draft.constant(trim(collapsed(value)), name, np.float32) for name, value in parameters]
        name = draft.add(x.op_type, inputs, (x.dtype, trim(values).shape), domain=QONNX, **x.attributes)
        draft.scope = scope
        return name

    def _tensor(self, x: Tensor, order: tuple[int, ...], full: bool) -> str:
        draft, name, stored = self.draft, x.name, x.stored
        axes = [x.axes[axis] for axis in order]
        wanted = tuple(1 if axis is None else stored[axis] for axis in axes)
        real = [axis for axis in axes if axis is not None]
        if real != sorted(real):
            slots = iter(real)
            permutation = [next(slots) if axis in real else axis for axis in range(len(stored))]
            stored = tuple(stored[axis] for axis in permutation)
            name = draft.add("Transpose", [name], (x.dtype, stored), perm=permutation)
        if stored != wanted and (full or (1,) * (len(wanted) - len(stored)) + stored != wanted):
            name = self.reshape(name, x.dtype, wanted)
        if full and (shape := tuple(x.shape[axis] for axis in order)) != wanted:
            name = draft.add(
                "Expand", [name, self.sizes([1 if a == b else a for a, b in zip(shape, wanted)])], (x.dtype, shape)
            )
        return name

    def reshape(self, name: str, dtype: Any, shape: Shape) -> str:
        before = self.draft.shape(name) or ()
        if len(shape) == 2 and len(before) > 2 and before[0] == shape[0]:
            return self.draft.add("Flatten", [name], (dtype, shape), axis=1)
        sizes = [n if isinstance(n, int) or before[i : i + 1] != (n,) else 0 for i, n in enumerate(shape)]
        unknown = [i for i, n in enumerate(sizes) if not isinstance(n, int)]
        if unknown:
            sizes[next((i for i in unknown if str(sizes[i]) not in self._symbols), unknown[0])] = -1
        return self.draft.add("Reshape", [name, self.sizes(sizes)], (dtype, shape))

    def sizes(self, sizes: Sequence[Any]) -> Any:
        """A shape as a node's input. Symbolic sizes are read from the inputs that have them."""
        if all(isinstance(size, int) for size in sizes):
            return list(sizes)
        parts: list[Any] = []
        for size in sizes:
            if not isinstance(size, int) and str(size) not in self._symbols:
                raise JaxqError(f"the size {size} cannot be written; export with a fixed batch size")
            if isinstance(size, int):
                parts.append([size])
            else:
                name, axis = self._symbols[str(size)]
                parts.append(self.draft.add("Gather", [self.draft.add("Shape", [name]), [axis]]))
        return self.draft.add("Concat", parts, axis=0)

    def elementwise(self, op_type: str, operands: Sequence[Value], result: Any, **attributes: Any) -> Tensor:
        """Adds a broadcasting node, in the layout of its largest operand."""
        rank, varying = len(result.shape), [x for x in operands if not isinstance(x, Constant) or x.value.size > 1]
        if len(varying) == 1 and isinstance(x := varying[0], Tensor) and x.shape == result.shape:  # any layout will do
            inputs = [
                self.place(Constant(v.value.reshape(()), v.label, v.recipe)) if isinstance(v, Constant) else x.name
                for v in operands
            ]
            name = self.draft.add(op_type, inputs, (result.dtype, x.stored), **attributes)
            return dataclasses.replace(x, name=name, dtype=np.dtype(result.dtype))
        tensors = [x for x in operands if isinstance(x, Tensor) and len(x.shape) == rank]
        largest = max(
            tensors, key=lambda x: sum(a is not None and n != 1 for a, n in zip(x.axes, x.shape)), default=None
        )
        order = largest.order if largest else tuple(range(rank))
        inputs = [self.place(x, order if x.shape else (), full=False) for x in operands]
        shapes = [self.draft.shape(name) or () for name in inputs]
        stored = _broadcast(shapes)
        name = self.draft.add(op_type, inputs, (result.dtype, stored), **attributes)
        places = [order.index(axis) - (rank - len(stored)) for axis in range(rank)]
        axes = tuple(p if p >= 0 and stored[p] == n else None for p, n in zip(places, result.shape))
        return Tensor(name, np.dtype(result.dtype), stored, axes, tuple(result.shape))


def _stored(name: str, dtype: Any, shape: Shape, order: Sequence[int]) -> Tensor:
    axes = tuple(list(order).index(axis) for axis in range(len(shape)))
    return Tensor(name, np.dtype(dtype), tuple(shape[axis] for axis in order), axes, tuple(shape))


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _without_leading_ones(x: np.ndarray) -> np.ndarray:
    return (
        x.reshape(x.shape[next((i for i, n in enumerate(x.shape) if n != 1), max(x.ndim - 1, 0)) :])
        if math.prod(x.shape)
        else x
    )
