"""A draft of an imported model: its own graph, with the trained values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnx.version_converter
from flax import nnx

from jaxq.errors import JaxqError
from jaxq.exporter import native
from jaxq.exporter.draft import Draft, value_info, walk
from jaxq.exporter.tensors import Constant, Value, Writer
from jaxq.importer import OnnxModule
from jaxq.importer.flow import Flow
from jaxq.importer.graph import Graph, Names, Node, Port
from jaxq.importer.inputs import example_shapes
from jaxq.importer.reader import read_port
from jaxq.importer.sites import NodeQuantizers
from jaxq.qat.functional import evaluating

_MOST_CONVERTED = 1024  # elements in a constant that ONNX's tools get to see


def draft_of(model: OnnxModule) -> Draft:
    plan = model.plan
    proto = onnx.ModelProto.FromString(plan.skeleton)
    for field, ports in ((proto.graph.input, plan.graph.inputs), (proto.graph.output, plan.graph.outputs)):
        declared = {info.name: info.SerializeToString() for info in (*proto.graph.value_info, *field)}
        del field[:]
        field.extend(
            onnx.ValueInfoProto.FromString(declared[p.name]) if p.name in declared else _info(p) for p in ports
        )
    for entry in proto.opset_import:
        entry.domain = entry.domain if entry.domain != "ai.onnx" else ""

    tensors = jax.jit(
        lambda variables: {
            n: t for n, t in plan.stored_tensors(variables).items() if n not in plan.constants or n in plan.gains
        }
    )(model.variables())
    constants = plan.constants | {
        name: plan.encodings[name].store(value)
        if name in plan.encodings
        else np.asarray(value).astype(plan.dtypes[name])
        for name, value in tensors.items()
    }
    nodes = list(map(_node, plan.graph.nodes))
    taken = [*constants, *(name for node in walk(nodes) for name in (node.name, *node.input, *node.output))]
    draft = Draft(proto, nodes, constants, names=Names(taken))
    annotations = {entry.tensor_name: entry for entry in proto.graph.quantization_annotation}
    for name, source in plan.sources.items():  # a constant that came apart keeps its label
        if name != source and source in annotations:
            proto.graph.quantization_annotation.add(
                tensor_name=name, quant_parameter_tensor_names=annotations[source].quant_parameter_tensor_names
            )
    draft.prune()
    return draft


def _info(port: Port) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=port.name) if port.dtype is None else value_info(port.name, port.dtype, port.shape)


def _node(node: Node) -> onnx.NodeProto:
    proto = onnx.NodeProto.FromString(node.source)
    proto.MergeFrom(onnx.NodeProto(name=node.name or None, input=node.inputs, output=node.outputs))
    proto.attribute.extend(
        onnx.helper.make_attribute(name, _graph(name, graph)) for name, graph in node.subgraphs.items()
    )
    return proto


def _graph(name: str, graph: Graph) -> onnx.GraphProto:
    nodes, outputs = list(map(_node, graph.nodes)), []
    for index, port in enumerate(graph.outputs):
        if port.name in graph.captures():  # a subgraph must compute its outputs itself
            nodes.append(onnx.helper.make_node("Identity", [port.name], [f"{port.name}/{name}_{index}"]))
            port = dataclasses.replace(port, name=nodes[-1].output[0])
        outputs.append(_info(port))
    return onnx.helper.make_graph(nodes, name, list(map(_info, graph.inputs)), outputs)


def _light_model(draft: Draft) -> onnx.ModelProto:
    """The model with its large constants as inputs, for ONNX's tools, which take no more than 2 GB."""
    model = onnx.ModelProto.FromString(draft.model.SerializeToString())
    model.graph.node.extend(draft.nodes)
    for name, value in draft.constants.items():
        if value.size > _MOST_CONVERTED:
            model.graph.input.append(value_info(name, value.dtype, value.shape))
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    declared = {entry.domain for entry in model.opset_import}
    model.opset_import.extend(onnx.helper.make_opsetid(d, 1) for d in {n.domain for n in walk(draft.nodes)} - declared)
    model.ir_version = max(model.ir_version, 4)
    return model


def upgrade(draft: Draft, opset: int) -> None:
    """Converts the draft's standard nodes to a newer opset."""
    if draft.opset() >= opset:
        return
    try:
        converted = onnx.version_converter.convert_version(_light_model(draft), opset).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise JaxqError(
            f"this needs opset {opset}, and onnx cannot convert the model's opset {draft.opset()}: {error}"
        ) from None
    draft.nodes = list(converted.node)
    draft.constants |= {
        t.name: onnx.numpy_helper.to_array(t) for t in converted.initializer if t.name not in draft.constants
    }
    draft.names = Names(
        [*draft.constants, *(name for node in walk(draft.nodes) for name in (node.name, *node.input, *node.output))]
    )
    draft.require(opset)


def learn_types(draft: Draft) -> None:
    """Notes what ONNX can infer of shapes. Where outputs had no type, that completes them too."""
    inferred = onnx.shape_inference.infer_shapes(_light_model(draft)).graph
    for info in (*inferred.input, *inferred.value_info, *inferred.output):
        port = read_port(info, info.name)
        if port.dtype is not None and port.shape is not None and info.name not in draft.constants:
            draft.types[info.name] = port.dtype, port.shape
    for output, info in zip(draft.model.graph.output, inferred.output):
        if not output.type.tensor_type.HasField("shape"):
            output.CopyFrom(info)


def add_quantizers(draft: Draft, model: OnnxModule, examples: Sequence[Any]) -> None:
    """Writes the quantizers that `jaxq.quantize` added, each in front of its node."""
    model = evaluating(model)
    layers = {layer.output: (key, layer) for key, layer in model.quantizers.items() if layer.names}
    fixed = Flow(model.plan.graph, model.plan.dtypes).constant
    read = {name for node in draft.nodes if node.output[0] in layers for name in node.input if name in fixed}
    part = model.plan.graph.only(Port(name) for name in sorted(read - draft.constants.keys()))
    computed = model.plan.interpreter().run(part, model.plan.stored_tensors(model.variables())) if part.outputs else []
    constants = draft.constants | {port.name: np.asarray(value) for port, value in zip(part.outputs, computed)}
    shapes, writer = _operand_shapes(model, examples), Writer(draft)

    def insert(node: onnx.NodeProto) -> bool:
        if node.output[0] not in layers:
            return False
        key, layer = layers[node.output[0]]
        given: list[Value] = [
            Constant(constants[name], name) if name in constants else _activation(writer, name, layer, i, shapes)
            for i, name in enumerate(node.input)
            if name
        ]
        graph, state = nnx.split(layer)
        operands = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in given]
        results, _ = native.write(
            writer, lambda state, *operands: nnx.merge(graph, state)(list(operands)), state, operands, given, f"{key}/"
        )
        for position, (before, after) in enumerate(zip(given, results)):
            if after is not before:
                node.input[position] = writer.place(after)
        return False

    draft.rewrite(insert)


def _activation(writer: Writer, name: str, layer: NodeQuantizers, position: int, shapes: dict[str, Any]) -> Value:
    """A tensor of which only the sizes that its quantizer depends on are fixed."""
    operand = next((operand for operand, at in layer.positions if at == position), "")
    if operand not in layer.names or (scheme := layer.quantizers[operand].scheme).spec.scaling != "dynamic":
        channels = layer.quantizers[operand].scheme.channels if operand in layer.names else ()
        return writer.given(name, np.float32, channels)
    shape = shapes[layer.output][position]
    symbols = jax.export.symbolic_shape(
        ",".join(f"size_{len(writer.draft.types)}_{axis}" for axis in range(len(shape)))
    )
    return writer.given(
        name, np.float32, tuple(shape[a] if a == scheme.axes[-1] % len(shape) else s for a, s in enumerate(symbols))
    )


def _operand_shapes(model: OnnxModule, examples: Sequence[Any]) -> dict[str, Any]:
    """Scales that are computed from an activation need its rank."""
    schemes = (quantizer.scheme for layer in model.quantizers.values() for quantizer in layer.quantizers.values())
    if not any(scheme.spec.scaling == "dynamic" and not scheme.is_weight for scheme in schemes):
        return {}
    examples = examples or [np.zeros(x.shape, x.dtype) for x in example_shapes(model.inputs, open_size=2)]
    names = {
        layer.output: [n for n in node.inputs if n]
        for layer in model.quantizers.values()
        for node in model.plan.graph.nodes
        if node.outputs[0] == layer.output
    }
    wanted = [name for name in dict.fromkeys(n for ns in names.values() for n in ns) if name not in model.plan.dtypes]
    found = dict(zip(wanted, jax.tree.leaves(jax.eval_shape(lambda: model(*examples, outputs=wanted)))))
    return {
        output: [found[name].shape if name in found else None for name in inputs] for output, inputs in names.items()
    }
