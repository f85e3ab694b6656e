"""ONNX out: a Flax model's jaxpr, or an imported model's own graph -> a draft -> QONNX or Q/DQ."""

from jaxq.exporter.export import to_onnx

__all__ = ["to_onnx"]
