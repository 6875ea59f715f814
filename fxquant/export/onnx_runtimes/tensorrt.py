"""The checker of TensorRT's rules, under its public name."""

from fxquant.runtimes.tensorrt.check import violations

__all__ = ["violations"]
