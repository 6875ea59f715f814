"""A `.pte`'s metadata: each entry is a constant method that returns its text."""

from pathlib import Path

from fxquant.export.metadata import KEYS, Metadata


def read_constant_methods(path: Path) -> Metadata:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path.read_bytes())
    return {key: program.load_method(key).execute([])[0] for key in KEYS if key in program.method_names}
