"""The checker of TensorRT's rules, under its public name."""

from fxquant.runtimes.tensorrt.write import violations

__all__ = ["violations"]
