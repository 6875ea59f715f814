"""Reads a `.pte` file back: what runs outside XNNPACK, and in which types XNNPACK runs the rest."""

import json
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as xnnpack
from executorch.exir._serialize import _flatbuffer, _program


@dataclass
class Contents:
    outside: list[str]
    """The kernels that ExecuTorch calls itself."""
    graphs: list[dict[str, Any]]
    """One for each delegate."""
    constants: list[bytes]

    @staticmethod
    def of(path: Path) -> "Contents":
        file = _program.deserialize_pte_binary(path.read_bytes())
        (plan,) = [each for each in file.program.execution_plan if each.name == "forward"]
        graphs = [_graph(each.data) for each in file.program.backend_delegate_data]
        return Contents([op.name for op in plan.operators], graphs, file.named_data.buffers if file.named_data else [])

    def nodes(self, on_integers: bool) -> Counter[str]:
        """By kind, but for conversions."""
        found: Counter[str] = Counter()
        for graph in self.graphs:
            tensors = [value["xvalue_union"] for value in graph["xvalues"]]
            integers = {each["tensor_value"].get("id_out", 0) for each in tensors if "quant_params" in each}
            for node in graph["xnodes"]:
                kind = node["xnode_union_type"].removeprefix("XNN")
                if kind != "Convert" and (node["xnode_union"].get("output_id", 0) in integers) == on_integers:
                    found[kind] += 1
        return found


def _graph(blob: bytes) -> dict[str, Any]:
    header = xnnpack.XNNHeader.from_bytes(blob[: xnnpack.XNNHeader.EXPECTED_LENGTH])
    with tempfile.TemporaryDirectory() as folder:
        schema, binary = Path(folder, "schema.fbs"), Path(folder, "graph.bin")
        schema.write_bytes(xnnpack._get_schema_bytes())
        binary.write_bytes(blob[header.flatbuffer_offset :][: header.flatbuffer_size])
        _flatbuffer._flatc_decompile(folder, str(schema), str(binary), ["--raw-binary"])
        return json.loads(re.sub(r"\binf\b", "Infinity", binary.with_suffix(".json").read_text()))
