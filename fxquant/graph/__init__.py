"""Graphs and the values that flow through them. Nothing here knows of quantization.

Read `module.py` first. It holds `Captured`, the graph module that capture returns and that passes edit, and `info.py`
holds that module's state. `ops.py` says what a node computes, and `editing.py` adds and removes modules. `calls.py`
and `trees.py` handle a model's arguments and results, and `state.py` runs a model without changing it.
"""

from fxquant.graph.module import Captured, opaque_modules, regions
from fxquant.graph.nodes import Leaf

__all__ = ["Captured", "Leaf", "opaque_modules", "regions"]
