"""ONNX's backend interface: `prepare(model).run(inputs)`, compiled with jit.

Unlike `from_onnx`, it leaves the `training_mode` of BatchNormalization and Dropout to the file.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import onnx
import onnx.backend.base

from jaxq.errors import JaxqError
from jaxq.importer import OnnxModule

_PLATFORMS = {"CPU": "cpu", "CUDA": "gpu", "TPU": "tpu"}


class PreparedModel(onnx.backend.base.BackendRep):
    def __init__(self, model: Any, device: Any, **options: Any) -> None:
        self._device = device
        with jax.default_device(device):
            self._module = OnnxModule(model, frozen=True, **options)
        self._module.set_attributes(deterministic=None, use_running_average=None)
        self._results = onnx.backend.base.namedtupledict("Outputs", [port.name for port in self._module.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list of inputs, a dict of them or one array. Returns NumPy arrays of the declared types."""
        module = self._module
        statistics = module.variables()["statistics"]
        with jax.default_device(self._device):
            results = module(
                *([inputs] if isinstance(inputs, Mapping) or hasattr(inputs, "shape") else inputs), **kwargs
            )
        for key, value in statistics.items():  # a run leaves no trace
            module.statistics[key][...] = value
        results = results if isinstance(results, tuple) else (results,)
        return self._results(*(_to_host(y, port.dtype) for port, y in zip(module.outputs, results)))


def _to_host(y: Any, declared: Any) -> Any:
    if isinstance(y, list):
        return [np.asarray(item) for item in y]
    stands_in = declared is not None and (declared.itemsize == 8 or declared.name.startswith("float6_"))
    return np.asarray(y).astype(declared) if stands_in else np.asarray(y)


def supports_device(device: str) -> bool:
    return _PLATFORMS.get(device.split(":")[0]) in ("cpu", jax.default_backend())


def prepare(model: Any, device: str | None = None, **options: Any) -> PreparedModel:
    """Loads a model for "CPU", "CUDA:1" or the like, by default for JAX's own device. Options go to `from_onnx`."""
    if device is None:
        return PreparedModel(model, None, **options)
    if not supports_device(device):
        raise JaxqError(f"JAX has no device {device!r} here")
    platform, _, index = device.partition(":")
    return PreparedModel(model, jax.local_devices(backend=_PLATFORMS[platform])[int(index or 0)], **options)


def run_model(model: Any, inputs: Any, device: str | None = None, **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str | None = None,
    outputs_info: Any = None,
    opset_version: int | None = None,
) -> tuple[Any, ...]:
    """Runs one node, by default at the newest opset."""
    given, wanted = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (node.input, node.output)
    )
    opset = onnx.helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", given, wanted), opset_imports=[opset])
    return run_model(model, inputs, device)
