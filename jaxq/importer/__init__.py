"""ONNX in: file -> graph -> plan -> a module that interprets the plan under jit."""

from jaxq.importer import ops as ops  # registers the operators
from jaxq.importer.module import OnnxModule, from_onnx
from jaxq.importer.registry import register_op

__all__ = ["OnnxModule", "from_onnx", "register_op"]
