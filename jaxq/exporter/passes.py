"""Clean-ups that turn traced arithmetic back into the nodes that hardware tools know."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from jaxq.exporter.draft import Draft, attributes_of, is_qonnx
from jaxq.exporter.tensors import Constant

Node = onnx.NodeProto


def tidy(draft: Draft, origins: Mapping[str, Constant]) -> None:
    for fuse in (_mean, _softmax, _batch_norm, _conv_bias):
        draft.prune()
        patterns = _Patterns(draft, origins)
        draft.rewrite(lambda node: fuse(patterns, node))  # noqa: B023


class _Patterns:
    def __init__(self, draft: Draft, origins: Mapping[str, Constant]) -> None:
        self.draft, self.origins, self.makers, self.readers = draft, origins, draft.makers(), draft.readers()

    def made_by(self, tensor: str, op_type: str, readers: int = 1) -> Any:
        """The node that makes `tensor`, if it has this type and nothing else needs its result."""
        node = self.makers.get(tensor)
        return node if node is not None and node.op_type == op_type and len(self.readers[tensor]) == readers else None

    def scalar(self, tensor: str) -> float | None:
        value = self.draft.constants.get(tensor)
        return value.item() if value is not None and value.size == 1 else None

    def runs_along_channels(self, tensor: str, data: str) -> bool:
        shape, whole = self.draft.shape(tensor), self.draft.shape(data)
        return (
            shape is not None
            and whole is not None
            and len(whole) > 1
            and (1,) * (len(whole) - len(shape)) + shape == (1, whole[1], *(1,) * (len(whole) - 2))
        )

    def replace(self, node: Node, op_type: str, inputs: Any, named_as: Node | None = None, **attributes: Any) -> bool:
        self.draft.scope = (named_as or node).name.rpartition("/")[0]
        self.draft.add(op_type, inputs, output=node.output[0], **attributes)
        if named_as is not None and named_as.op_type == op_type:
            self.draft.nodes[-1].name = named_as.name
        return True


def _mean(graph: _Patterns, node: Node) -> bool:
    if node.op_type != "Div" or not (count := graph.scalar(node.input[1])):
        return False
    product = graph.made_by(node.input[0], "Mul")
    if product and graph.scalar(product.input[1]) == count and (pool := graph.made_by(product.input[0], "AveragePool")):
        return graph.replace(node, "AveragePool", pool.input, **attributes_of(pool))
    if total := graph.made_by(node.input[0], "ReduceSum"):
        (dtype, shape), axes = graph.draft.types.get(total.input[0], (None, ())), attributes_of(total)["axes"]
        if dtype is not None and dtype.kind == "f" and math.prod(shape[axis] for axis in axes) == count:
            if len(shape) > 3 and axes == list(range(2, len(shape))):
                return graph.replace(node, "GlobalAveragePool", total.input)
            return graph.replace(node, "ReduceMean", total.input, axes=axes, keepdims=1)
    return False


def _softmax(graph: _Patterns, node: Node) -> bool:
    power = node.op_type == "Div" and graph.made_by(node.input[0], "Exp", readers=2)
    total = power and graph.made_by(node.input[1], "ReduceSum")
    shifted = total and total.input[0] == power.output[0] and graph.made_by(power.input[0], "Sub")  # type: ignore[union-attr]
    if not shifted:
        return False
    largest = shifted.input[1]
    if floor := graph.made_by(largest, "Max"):
        largest = next((name for name in floor.input if graph.scalar(name) != -np.inf), "")
    top, axes = graph.made_by(largest, "ReduceMax"), attributes_of(total)["axes"]  # type: ignore[arg-type]
    if top and top.input[0] == shifted.input[0] and attributes_of(top)["axes"] == axes and len(axes) == 1:
        return graph.replace(node, "Softmax", top.input, axis=axes[0])
    return False


def _batch_norm(graph: _Patterns, node: Node) -> bool:
    """Flax computes `(x - mean) * (rsqrt(var + epsilon) * gain) + bias`, perhaps without gain or bias."""
    product = graph.made_by(node.input[0], "Mul") if node.op_type == "Add" else node if node.op_type == "Mul" else None
    centred = product and graph.made_by(product.input[0], "Sub")
    if not centred or (
        node is product
        and [r and r.op_type for r in graph.readers[node.output[0]]] == ["Add"]
        and _has_bias(graph, node)
    ):
        return False
    (x, mean), factor = centred.input, product.input[1]  # type: ignore[union-attr]
    if not all(name in graph.origins and graph.runs_along_channels(name, x) for name in (mean, factor, node.input[1])):
        return False
    root, gain = _operands(graph.origins[factor], "mul") or (graph.origins[factor], None)
    variance = _operands(next(iter(_operands(root, "rsqrt")), root), "add")
    if not variance or variance[1].value.size > 1:
        return False
    draft, channels = graph.draft, graph.draft.constants[mean].size
    draft.scope = centred.name.rpartition("/")[0]
    bias = 0 if node is product else draft.constants[node.input[1]]
    vectors = {
        "gain": gain.value if gain else 1,
        "shift": bias,
        "running_mean": draft.constants[mean],
        "running_var": variance[0].value,
    }
    inputs = [
        draft.constant(np.broadcast_to(np.ravel(v), channels), name, draft.constants[mean].dtype)
        for name, v in vectors.items()
    ]
    return graph.replace(node, "BatchNormalization", [x, *inputs], centred, epsilon=variance[1].value.item())


def _has_bias(graph: _Patterns, product: Node) -> bool:
    (add,) = graph.readers[product.output[0]]
    return bool(add and add.input[1] in graph.origins and graph.runs_along_channels(add.input[1], product.output[0]))


def _operands(x: Constant, primitive: str) -> tuple[Any, ...]:
    while x.recipe and x.recipe[0] in ("reshape", "broadcast_in_dim"):
        x = x.recipe[1][0]
    return x.recipe[1] if x.recipe and x.recipe[0] == primitive else ()


def _conv_bias(graph: _Patterns, node: Node) -> bool:
    conv = node.op_type == "Add" and (
        graph.made_by(node.input[0], "Conv") or graph.made_by(node.input[0], "ConvTranspose")
    )
    if not conv or len(conv.input) > 2 or not graph.runs_along_channels(bias := node.input[1], node.input[0]):
        return False
    draft, maker = graph.draft, graph.makers.get(bias)
    stored = list(maker.input) if maker is not None and is_qonnx(maker) else [bias]
    if not all(name in draft.constants for name in stored):
        return False
    flat = [
        draft.constant(value.reshape(-1 if value.ndim else ()), name.rpartition("/")[2] + "s")
        for name in stored
        for value in [draft.constants[name]]
    ]
    if maker is not None:
        draft.scope = maker.name.rpartition("/")[0]
        flat = [
            draft.add(
                maker.op_type, flat, (np.float32, draft.shape(flat[0])), domain=maker.domain, **attributes_of(maker)
            )
        ]
    return graph.replace(node, conv.op_type, [*conv.input, *flat], conv, **attributes_of(conv))
