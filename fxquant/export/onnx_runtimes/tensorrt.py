"""The checker of TensorRT's rules, under its public name."""

from fxquant.runtimes.tensorrt.check import oldest_release, violations

__all__ = ["oldest_release", "violations"]
