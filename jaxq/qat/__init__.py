"""Quantization-aware training and calibration of Flax models."""

from jaxq.qat.calibration import calibrate
from jaxq.qat.costs import bit_operations, model_size
from jaxq.qat.quantizer import Quantizer
from jaxq.qat.spec import Rule, Spec
from jaxq.qat.transform import float_parameters, quantize

__all__ = ["Quantizer", "Rule", "Spec", "bit_operations", "calibrate", "float_parameters", "model_size", "quantize"]
