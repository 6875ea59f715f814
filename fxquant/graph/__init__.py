"""Graphs and the values that flow through them. Nothing here knows of quantization."""

from fxquant.graph.module import Captured, opaque_modules, regions
from fxquant.graph.nodes import Leaf

__all__ = ["Captured", "Leaf", "opaque_modules", "regions"]
