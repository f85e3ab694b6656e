"""Where `jaxq.quantize` puts quantizers in an imported graph: on the float operands of its products."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.importer.flow import Flow, is_quantizer
from jaxq.importer.graph import Node, Port
from jaxq.importer.plan import Plan, Variables, keyed
from jaxq.ops.arguments import is_float
from jaxq.qat.hooks import LayerQuantizers
from jaxq.qat.layers import Operand, Site, quantize_operands
from jaxq.qat.quantizer import Quantizer
from jaxq.qat.spec import Formats


class NodeQuantizers(LayerQuantizers):
    """Quantizes a node's operands: `input` and `weight`, or `input` and `other` in a product of activations."""

    def __init__(self, site: Site, formats: Formats, node: Node, earlier: Any) -> None:
        super().__init__(site, formats, earlier=earlier)
        self.output, self.positions = node.outputs[0], tuple(zip(site.operands, site.positions))

    def __call__(self, operands: list[Any]) -> list[Any]:
        if not is_float(operands[0].dtype):
            return operands
        # The module has checked the ranges outside jit, where it can.
        functions, at = {name: quantizer.apply for name, quantizer in self.quantizers.items()}, dict(self.positions)
        operands, x, w = list(operands), at.get("input"), at.get("weight")
        given = [None if i is None or i >= len(operands) else operands[i] for i in (x, w, 2)]
        for position, result in zip((x, w, 2), quantize_operands(functions, self.bias_bits, *given)):
            if position is not None and result is not None:
                operands[position] = result
        if "other" in functions:
            operands[at["other"]] = functions["other"](jnp.asarray(operands[at["other"]])).values
        return operands


def quantizers_in(layers: Mapping[str, NodeQuantizers]) -> list[Quantizer]:
    return [quantizer for key in sorted(layers) for quantizer in layers[key].quantizers.values()]


def _flow(plan: Plan) -> Flow:
    return Flow(plan.graph, plan.dtypes)


def find_sites(plan: Plan, variables: Variables, prefix: str) -> dict[str, tuple[Site, Node]]:
    """Each layer by its key. Its path is the node's name without a leading slash, or else its output's."""
    flow = _flow(plan)
    nodes = [
        n
        for n in plan.graph.nodes
        if n.domain == "" and n.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather")
    ]
    nodes = [node for node in nodes if node.outputs[0] not in flow.constant or node.op_type == "Gather"]
    fixed = plan.graph.only(Port(name) for node in nodes for name in node.inputs if name in flow.constant)
    arrays = jax.eval_shape(lambda v: plan.interpreter().run(fixed, plan.stored_tensors(v)), variables)
    shapes = {port.name: array.shape for port, array in zip(fixed.outputs, arrays)}
    tables = set(plan.tensors["weights"].values()) | set(plan.tensors["frozen"].values())

    sites = {}
    for node in nodes:
        if node.op_type == "Gather" and not (node.inputs[0] in tables and is_float(plan.dtypes[node.inputs[0]])):
            continue
        operands, positions = {}, []
        for position, axes in enumerate(_summed_axes(node, shapes)):
            source, shape = flow.source(tensor := node.inputs[position]), shapes.get(tensor)
            if source is None or not is_quantizer(source):
                name = (
                    "weight"
                    if shape is not None and "weight" not in operands
                    else "other"
                    if "input" in operands
                    else "input"
                )
                operands[name] = Operand(shape is not None, shape or _features(node, position, shapes), axes)
                positions.append(position)
        if operands:
            path = "/".join(filter(None, (prefix, (node.name or node.outputs[0]).strip("/"))))
            # Only a bias with an entry for each output can go on the accumulator's grid.
            plain = node.attributes.get("alpha", 1) == node.attributes.get("beta", 1) == 1
            has_bias = (
                plain
                and len(shapes.get((*node.inputs, "", "")[2], ())) == 1
                and (node.op_type != "ConvTranspose" or node.attributes.get("group", 1) == 1)
            )
            sites[node.outputs[0]] = Site(path, operands, has_bias, tuple(positions)), node
    names = {node.name or output: output for output, (_, node) in sites.items()}
    names = names if len(names) == len(sites) else {output: output for output in sites}
    return {key: sites[names[name]] for key, name in keyed(names).items()}


def _summed_axes(node: Node, shapes: Mapping[str, tuple[int, ...]]) -> list[tuple[int, ...]]:
    """For each operand, with the axis of the channels last."""
    if node.op_type == "Gather":
        rank = len(shapes[node.inputs[0]])
        return [tuple(axis - rank for axis in range(rank) if axis != node.attributes.get("axis", 0) % rank)]
    if node.op_type == "MatMul":
        return [(-1,), (-min(len(shapes.get(node.inputs[1], (0, 0))), 2),)]
    if node.op_type == "Gemm":
        return [(-2 if node.attributes.get("transA") else -1,), (-1 if node.attributes.get("transB") else -2,)]
    rank = len(shapes.get(node.inputs[1], ())) or 2 + len(node.attributes.get("kernel_shape", (0, 0)))
    spatial = range(2 - rank, 0)
    return [(*spatial, 1 - rank), (*spatial, 1 - rank if node.op_type == "Conv" else -rank)]


def _features(node: Node, position: int, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...] | None:
    """An activation's last axes as far as its channels, which the weights tell."""
    if position or (kernel := shapes.get(node.inputs[1])) is None:
        return None
    activation_axes, weight_axes = _summed_axes(node, shapes)
    groups = node.attributes.get("group", 1) if node.op_type == "Conv" else 1
    return (kernel[weight_axes[-1]] * groups, *(1,) * (-1 - activation_axes[-1]))


def covered_tensors(plan: Plan, layers: Iterable[NodeQuantizers], or_declined: bool) -> set[str]:
    """The stored tensors that pass a quantizer, the file's own or an added one."""
    flow = _flow(plan)
    tensors = [node.inputs[0] for node in flow.nodes if is_quantizer(node)]
    for layer in layers:
        inputs = flow.maker[layer.output].inputs
        tensors += [inputs[position] for name, position in layer.positions if or_declined or name in layer.names]
        tensors += inputs[2:] if layer.bias_bits else []
    stored = plan.graph.only(Port(name) for name in tensors if name in flow.constant)
    return {*stored.captures(), *plan.encodings}
