"""A `.tflite`'s metadata: entries in the model's own table, and a zip of associated files after the model."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

from fxquant.export.metadata import KEYS, Metadata


def with_associated_file(content: bytes, entries: dict[str, Any]) -> bytes:
    """Runtimes ignore what follows the model, and zip readers what precedes the archive."""
    if not entries:
        return content
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo("metadata.json"), json.dumps(entries))
    return file.getvalue()


def read_entries(path: Path) -> Metadata:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(path.read_bytes())
    entries = [model.Metadata(index) for index in range(model.MetadataLength())]
    buffers = {entry.Name().decode(): model.Buffers(entry.Buffer()) for entry in entries}
    return {key: buffers[key].DataAsNumpy().tobytes().decode() for key in KEYS if key in buffers}
