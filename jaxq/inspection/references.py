"""Runs ONNX Runtime or qonnx on a file, and returns every tensor that it computes."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from jaxq.errors import JaxqError
from jaxq.importer.reader import Source, path_of, read_model

Tensors = dict[str, np.ndarray]
Runner = Callable[[Tensors], Tensors]


def runner(reference: str, source: Source, feed: Tensors, tensors: list[str]) -> Runner:
    """A function from inputs like `feed` to those of `tensors` that the reference has."""
    if not importlib.util.find_spec(reference):
        raise JaxqError(f"comparing this model needs {reference}: pip install 'jaxq[compare]'")
    model, path = onnx.ModelProto(), path_of(source)
    model.CopyFrom(read_model(source))
    known = {name for node in model.graph.node for name in node.output}
    return REFERENCES[reference](
        model, str(path.parent) if path else "", feed, [name for name in tensors if name in known]
    )


def _onnxruntime(model: onnx.ModelProto, folder: str, _feed: Tensors, tensors: list[str]) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # each node as written
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # some kernels quantize each thread's rows by themselves
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums may saturate without VNNI
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    declared = {info.name for info in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors if name not in declared)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda feed: dict(zip(tensors, session.run(tensors, feed)))


def _qonnx(model: onnx.ModelProto, folder: str, feed: Tensors, tensors: list[str]) -> Runner:
    from qonnx.core.onnx_exec import execute_onnx

    onnx.load_external_data_for_model(model, folder)
    wrapper = with_shapes(model, feed)

    def run(feed: Tensors) -> Tensors:
        with warnings.catch_warnings(action="ignore"):  # of shapes that it could not infer
            found = execute_onnx(wrapper, feed, return_full_exec_context=True)
        return {name: found[name] for name in tensors if name in found}

    return run


def with_shapes(model: onnx.ModelProto, feed: Tensors) -> Any:
    """A copy for qonnx's executor, which needs the shape of every tensor."""
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.transformation.infer_shapes import InferShapes

    wrapper = ModelWrapper(model, make_deepcopy=True)
    for port in [port for port in wrapper.graph.input if port.name in feed]:
        wrapper.set_tensor_shape(port.name, np.shape(feed[port.name]), port.type.tensor_type.elem_type)
        wrapper.set_tensor_datatype(port.name, wrapper.get_tensor_datatype(port.name))  # Im2Col needs one
    del wrapper.graph.value_info[:]
    for port in wrapper.graph.output:
        port.type.tensor_type.ClearField("shape")
    return wrapper.transform(InferShapes())


REFERENCES = {"onnxruntime": _onnxruntime, "qonnx": _qonnx}
