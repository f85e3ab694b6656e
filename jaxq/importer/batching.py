"""Runs a graph that was exported for one batch size on another.

Such a graph may have its batch size baked into any constant. So the rows go through it in groups of
that size, each node under `vmap`, and a last group that is short is filled with copies of its last row.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.errors import JaxqError
from jaxq.importer.graph import Node, quoted
from jaxq.importer.registry import operator_of, schema_of
from jaxq.importer.values import is_static
from jaxq.ops.arguments import Array

_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_ALONG_AN_AXIS = {
    "Softmax",
    "LogSoftmax",
    "Hardmax",
    "Concat",
    "Split",
    "TopK",
    "ArgMax",
    "ArgMin",
    "LpNormalization",
}


@dataclasses.dataclass(frozen=True)
class Grouped:
    """A value with a leading axis over the groups."""

    value: Any
    stride: int | None  # within a group, flat element i belongs to row `i // stride % size`; None if unknown

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.value, "shape", (0,))[1:]


@dataclasses.dataclass(frozen=True)
class Batch:
    size: int  # that the file declares
    rows: int  # that the caller gave

    @property
    def groups(self) -> int:
        return -(-self.rows // self.size)

    def split(self, x: Array) -> Grouped:
        last = jnp.broadcast_to(x[-1:], (self.size - 1, *x.shape[1:]))
        if self.groups * self.size != self.rows:
            x = jax.lax.dynamic_slice_in_dim(jnp.concatenate([x, last]), 0, self.groups * self.size)
        return Grouped(x.reshape(self.groups, self.size, *x.shape[1:]), math.prod(x.shape[1:]))

    def join(self, name: str, y: Grouped) -> Array:
        axis = self._axis(y)
        if axis is None and self.size == 1:
            axis = y.shape.index(1) if 1 in y.shape else None
            if axis is None:
                return y.value
        elif axis is None and y.shape[:1] == (self.size,):
            axis = 0
        if axis is None or y.shape[axis] != self.size:
            raise JaxqError(f"the output {quoted(name)} has no batch axis, so the batch size must be {self.size}")
        merged = jnp.moveaxis(y.value, 0, axis).reshape(*y.shape[:axis], self.groups * self.size, *y.shape[axis + 1 :])
        return jax.lax.slice_in_dim(merged, 0, self.rows, axis=axis)

    def unpadded(self, x: Array) -> Array:
        """The real rows of what a `whole_batch` operator is given."""
        return x[: len(x) * self.rows // (self.groups * self.size)]

    def on_all_rows(
        self, call: Callable[[list[Any]], Any], operands: Sequence[Any], like: Grouped | None = None
    ) -> list[Any]:
        """Calls a function on the groups joined together. Each result is shaped as its operand, or as `like`."""
        whole = [
            x.value.reshape(self.groups * x.shape[0], *x.shape[1:]) if isinstance(x, Grouped) else x for x in operands
        ]
        results = call(whole)
        return [
            Grouped(y.reshape(x.value.shape), x.stride) if isinstance(x, Grouped) and y.ndim == len(x.shape) else y
            for x, y in zip([like] * len(results) if like else operands, results)
        ]

    def apply(self, node: Node, call: Callable[[list[Any]], tuple[Any, ...]], operands: Sequence[Any]) -> Sequence[Any]:
        grouped = {i: x for i, x in enumerate(operands) if isinstance(x, Grouped)}
        if operator_of(node).whole_batch and list(grouped) == [0] and grouped[0].shape:
            return self.on_all_rows(call, operands, like=grouped[0])

        if operator_of(node).rowwise and list(grouped) == [0] and grouped[0].shape:
            (y,) = call([jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), grouped[0].value), *operands[1:]])
            y = y.reshape(self.groups, -1, *y.shape[1:])
            return [Grouped(y, self._follow(node, operands, y.shape[1:]))]

        static: dict[int, Any] = {}

        def one_group(group: dict[int, Any]) -> list[Any]:
            results = call([group.get(i, x) for i, x in enumerate(operands)])
            static.update({i: y for i, y in enumerate(results) if is_static(y)})
            return [None if i in static else y for i, y in enumerate(results)]

        mapped = jax.vmap(one_group)({i: x.value for i, x in grouped.items()})
        return [
            static[i] if i in static else Grouped(y, self._follow(node, operands, Grouped(y, None).shape))
            for i, y in enumerate(mapped)
        ]

    def _axis(self, x: Grouped) -> int | None:
        """The axis that tells a group's rows apart."""
        if self.size == 1 or not x.stride:
            return None
        for axis in range(len(x.shape)):
            if math.prod(x.shape[axis + 1 :]) <= x.stride and x.stride * self.size <= math.prod(x.shape[axis:]):
                return axis
        return None

    def _follow(self, node: Node, operands: Sequence[Any], shape: tuple[int, ...]) -> int | None:
        """The stride of rows in a node's result. Refuses a node that is seen to mix rows."""
        strides, mixes = [], False
        for position, x in enumerate(operands[: len(node.inputs)]):
            if not isinstance(x, Grouped) or not x.stride:
                continue
            if node.op_type in _RESHAPES:
                return x.stride
            if (axis := self._axis(x)) is None:
                continue
            rank = len(x.shape)
            mixes |= axis in [a % rank for a in _worked_axes(node, operands, position, rank)]
            if node.op_type == "Transpose":
                moved = node.attributes.get("perm", list(range(rank))[::-1]).index(axis)
            elif node.op_type in ("RNN", "GRU", "LSTM"):
                moved = 0 if node.attributes.get("layout") else len(shape) - 2
            else:  # broadcasting adds axes in front; most else that changes the rank does so behind the batch
                moved = axis + len(shape) - rank if len(shape) > rank and node.op_type != "Gather" else axis
            if moved < len(shape) and shape[moved] == x.shape[axis]:
                strides.append(x.stride // math.prod(x.shape[axis + 1 :]) * math.prod(shape[moved + 1 :]))
        if mixes or len(set(strides)) > 1:
            raise JaxqError(f"it combines the rows of a batch, so the batch size must be the file's {self.size}")
        return strides[0] if strides else None


def _worked_axes(node: Node, operands: Sequence[Any], position: int, rank: int) -> list[int]:
    """The axes of an input along which a node combines or reorders elements."""
    attributes, op_type = node.attributes, node.op_type
    if op_type in ("MatMul", "MatMulInteger"):
        return [[-1], [-2]][position] if position < 2 else []
    if op_type == "Gemm" and position < 2:
        return [1 - position ^ attributes.get(("transA", "transB")[position], 0)]
    if op_type in _ALONG_AN_AXIS or (op_type == "Gather" and position == 0):
        schema = schema_of(op_type, node.opset)
        return [attributes.get("axis", schema.attributes["axis"].default_value.i if schema else 0)]
    if position > 0:
        return []
    if op_type in ("RNN", "GRU", "LSTM"):
        return [attributes.get("layout", 0)]
    if op_type.startswith(("Reduce", "Cum")):
        given = operands[1].ravel().tolist() if len(operands) > 1 and operands[1] is not None else None
        return attributes.get("axes", given) or ([] if attributes.get("noop_with_empty_axes") else list(range(rank)))
    if op_type == "LayerNormalization":
        return list(range(attributes.get("axis", -1) % rank, rank))
    return [-2] if op_type == "Attention" else []
