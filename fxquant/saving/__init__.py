"""A student as one safetensors file, which holds its graphs and tensors but no code, and nothing of the user's data."""

from fxquant.saving.student import load, save

__all__ = ["load", "save"]
