"""Seeing what quantization did to a model, and where jaxq and a reference runtime part."""

from jaxq.inspection.comparison import Comparison, compare
from jaxq.inspection.report import Summary, summary

__all__ = ["Comparison", "Summary", "compare", "summary"]
