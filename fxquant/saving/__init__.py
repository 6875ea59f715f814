"""A student as one safetensors file, which holds its graphs and tensors but no code, and nothing of the user's data.

Read `student.py` first, for `save` and `load`. `modules.py` and `values.py` turn modules and values into JSON and back.
A file may name only what `allowed.py` lists, or what the caller's own model and extensions hold. `probes.py` notices
when that code has changed since the file was written. Each `format*.py` opens the files of an older format.
"""

from fxquant.saving.student import load, save

__all__ = ["load", "save"]
