"""Imports the library behind an operator that a stored graph names. Until then, `torch.ops` lacks the operator."""

from importlib import import_module

_LIBRARIES = {"torch.ops.torchvision.": "torchvision"}
"""A file chooses only among these, so it cannot have any other module imported."""


def import_library_of(function_name: str) -> None:
    for prefix, library in _LIBRARIES.items():
        if function_name.startswith(prefix):
            import_module(library)
