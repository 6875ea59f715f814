"""Checks a file in LiteRT, with XNNPACK and with the built-in kernels."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import ExportError
from fxquant.export.isolation import Session, worker
from fxquant.export.job import ExportJob, in_float32
from fxquant.export.refusals import Unverified, whole_reason
from fxquant.graph import analysis
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.placement.grids import keeps_grid
from fxquant.runtimes.litert.flatbuffer import Grid
from fxquant.runtimes.litert.layout import Value
from fxquant.runtimes.litert.step import codes_of
from fxquant.runtimes.litert.translation import Translation

KERNELS = {"XNNPACK": "AUTO", "the built-in kernels": "BUILTIN_WITHOUT_DEFAULT_DELEGATES"}


def verify_file(job: ExportJob, lowered: Captured, translation: Translation, content: bytes) -> None:
    """Kernels round a few values the other way, and in a deep model that grows as large as a fault.

    So a twin of the file gives every tensor, and each op of the student must agree to one step on the file's own
    inputs to it. The file must then give what its twin does.
    """
    watched = list(dict.fromkeys([*translation.outputs, *(value.index for value in translation.rounded.values())]))
    inputs = {f"input{number}": index for number, index in enumerate(translation.inputs)}
    twin = translation.file.to_bytes(inputs, {f"output{i}": i for i in watched if i not in translation.inputs})
    runtimes = {name: [_load(each, name) for each in (content, twin)] for name in KERNELS}

    def run(tensors: list[Tensor]) -> Any:
        call = in_float32(with_tensors(job.interface.example, tensors))
        for name, (real, watching) in runtimes.items():
            outputs = _run(real, translation, tensors_in(call), translation.outputs)
            seen = _run(watching, translation, tensors_in(call), watched)
            expected = tensors_in(analysis.run(lowered, call.copy(), evaluate=_InStep(translation, seen, name)))
            for number, (index, want) in enumerate(zip(translation.outputs, expected, strict=True)):
                got, tensor = outputs[index], translation.file.tensors[index]
                got = (got.float() - tensor.zero_point) * tensor.scales[0] if tensor.scales else got
                want = want.permute(translation.order_at_edge(want.dim()))
                if not (got - want).abs().max() <= 1e-5 * want.abs().max().clamp(min=1e-3):
                    raise ExportError(f"with {name}, output {number} is not what its operators give one by one")
        return call.dry_run(lowered)

    job.verify(lambda: run, "LiteRT")


class _InStep:
    """Evaluates a node, and goes on from the file's tensor wherever that is close enough."""

    def __init__(self, translation: Translation, seen: dict[int, Tensor], kernels: str) -> None:
        self.rounded, self.seen, self.kernels = translation.rounded, seen, kernels

    def __call__(self, graph: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> Any:
        expected = analysis.evaluate(graph, node, values)
        if (value := self.rounded.get(node)) is None:
            return expected
        actual = _values_of(self.seen[value.index], value)
        source, allowed = Op(graph, node.all_input_nodes[0]), 1.5
        if source.kind == "resize" and not keeps_grid(source) and self.kernels != "XNNPACK":
            allowed += 255 * sum(value.shape[2:]) / 2**11  # they hold the ratio of the sizes in 10 bits, and so drift
        if not (steps := float((actual - expected).abs().max()) / value.grid.scale) < allowed:
            name = getattr(source.module, "name", source.name)
            raise ExportError(f"with {self.kernels}, `{name}` is off by {steps:.0f} steps of its grid")
        return actual


def _values_of(codes: Tensor, value: Value) -> Tensor:
    codes = codes.reshape(value.sizes()).permute([value.order.index(axis) for axis in range(len(value.order))])
    return (codes.float().contiguous() - value.grid.zero_point) * value.grid.scale


def _load(content: bytes, kernels: str) -> Session:
    try:
        return Session(worker.load_in_litert, content, KERNELS[kernels])
    except ExportError as error:
        raise Unverified(f"LiteRT cannot load the file with {kernels}: {whole_reason(error)}") from error


def _run(
    session: Session, translation: Translation, tensors: Sequence[Tensor], wanted: Iterable[int]
) -> dict[int, Tensor]:
    given = {}
    for index, x in zip(translation.inputs, tensors, strict=True):
        tensor, x = translation.file.tensors[index], x.float().permute(translation.order_at_edge(x.dim()))
        x = codes_of(x, Grid(tensor.scales[0], tensor.zero_point)) if tensor.scales else x
        given[index] = x.contiguous().numpy()
    return {index: torch.as_tensor(array) for index, array in session(given, list(wanted)).items()}
