"""Turns a model into a graph, and checks the graph against the model.

Read `capture.py` first. It traces, compares, and keeps the Python of any module whose trace is wrong. `tracer.py` makes
one trace, in which `recorder.py` turns each torch call into a node and `symbols.py` keeps sizes symbolic. `modes.py`
merges the traces of train and eval mode. `programs.py` first makes a plain module of a `torch.export` program.
"""

from fxquant.tracing.capture import capture

__all__ = ["capture"]
