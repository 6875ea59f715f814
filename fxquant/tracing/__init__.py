"""From a model to a graph that is checked against it."""

from fxquant.tracing.capture import capture

__all__ = ["capture"]
