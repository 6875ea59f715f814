"""`read_metadata`, for a file of any kind."""

import os
from pathlib import Path
from typing import Any

from fxquant.errors import ConfigError, Error, summary
from fxquant.export.metadata import parsed
from fxquant.runtimes import catalog
from fxquant.targets import TARGETS
from fxquant.tensor_files import read_description

_SAVED_STUDENT = ".safetensors"


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read the metadata of an exported file or a saved student.

    Args:
        path: a file that ends in `.onnx`, `.tflite`, `.pte`, `.pt`, `.pt2` or `.safetensors`.

    Returns:
        A dict with those of `"preprocessing"`, `"labels"` and `"needs"` that the file records. `"needs"` is the oldest
        release of TensorRT that reads the file.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix == _SAVED_STUDENT:
        return parsed(read_description(path).get("metadata", {}))
    runtimes = [*map(catalog.built_in, TARGETS), *catalog.torch_files().values()]
    runtime = next((each for each in runtimes if each.suffix == suffix), None)
    if runtime is None:
        suffixes = ", ".join(dict.fromkeys([*(each.suffix for each in runtimes), _SAVED_STUDENT]))
        raise ConfigError(f"`{path}` must end in one of {suffixes}")
    try:
        return parsed(runtime.metadata(path))
    except Error:
        raise
    except Exception as error:  # Each format's reader has errors of its own.
        raise ConfigError(f"cannot read `{path}`: {summary(error)}") from error
