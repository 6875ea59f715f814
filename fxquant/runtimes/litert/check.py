"""Checks a file in LiteRT, op by op.

Kernels round a few values the other way, and in a deep model that grows as large as a fault. So a twin of the file
gives every tensor, and each op of the student must agree to one step on the file's own inputs to it. The file must
then give what its twin does.
"""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from fxquant.export import Draft, Outcome, isolation
from fxquant.export.job import Run
from fxquant.graph import analysis
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op
from fxquant.graph.trees import tensors_in
from fxquant.placement.grids import keeps_grid
from fxquant.runtimes.litert import run
from fxquant.runtimes.litert.layout import Value
from fxquant.runtimes.litert.translation import Translation

XNNPACK = "XNNPACK"
RESOLVERS = {XNNPACK: "AUTO", "the built-in kernels": "BUILTIN_WITHOUT_DEFAULT_DELEGATES"}
"""LiteRT's name for each set of kernels."""

_ALLOWED_STEPS = 1.5
"""A rounding that falls the other way is one step of the grid, and a fault is at least two."""
_RATIO_BITS = 10
"""The built-in resizing holds the ratio of the sizes in this many bits, and so drifts along an axis."""
_FLOAT_ERROR = 1e-5
_LEAST_PEAK = 1e-3
"""An output is compared as if its peak were at least this, so that one of zeros has a tolerance too."""


@dataclass(frozen=True)
class Written:
    lowered: Captured
    translation: Translation
    channels_last: bool


def load(content: bytes, kernels: str, channels_last: bool, as_codes: bool = False, threads: int = 1) -> Run:
    """The layout changes on this side of the worker, so that a file's time does not include that."""
    loaded = isolation.on_tensors(isolation.start(run.load, content, RESOLVERS[kernels], as_codes, threads))

    def moved(x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.permute(axes) if channels_last and x.dim() == 4 else x

    def in_torchs_layout(tensors: list[Tensor]) -> list[Tensor]:
        outputs = loaded([moved(x.float(), run.TO_CHANNELS_LAST).contiguous() for x in tensors])
        return outputs if as_codes else [moved(y, run.TO_CHANNELS_FIRST) for y in outputs]

    return in_torchs_layout


def find_problem(draft: Draft) -> str | None:
    for kernels in RESOLVERS:
        comparison = _OpByOp(draft.notes, kernels)
        if problem := draft.find_problem("LiteRT", comparison.load, comparison):
            return problem
    return None


class _Fault(Exception):
    """Ends the run of the student at the first op that differs."""


class _OpByOp:
    def __init__(self, written: Written, kernels: str) -> None:
        self.written = written
        self.kernels = kernels
        translation = written.translation
        rounded = [value.index for value in translation.rounded.values()]
        self.watched = list(dict.fromkeys([*translation.inputs, *translation.outputs, *rounded]))

    def load(self, path: Path) -> Run:
        """Loads the twin too."""
        translation = self.written.translation
        inputs = {f"input{number}": index for number, index in enumerate(translation.inputs)}
        outputs = {f"output{index}": index for index in self.watched if index not in translation.inputs}
        twin = translation.file.to_bytes(inputs, outputs)
        self.twin = load(twin, self.kernels, self.written.channels_last, as_codes=True)
        return load(path.read_bytes(), self.kernels, self.written.channels_last)

    def __call__(self, outcome: Outcome) -> str | None:
        lowered = self.written.lowered
        codes = dict(zip(self.watched, self.twin(tensors_in(outcome.call)), strict=True))
        try:
            step_by_step = analysis.run(lowered, outcome.call.copy(), evaluate=functools.partial(self._step, codes))
        except _Fault as fault:
            return f"with {self.kernels}, {fault}"
        for number, (want, got) in enumerate(zip(tensors_in(step_by_step), outcome.actual, strict=True)):
            if not (got - want).abs().max() <= _FLOAT_ERROR * want.abs().max().clamp(min=_LEAST_PEAK):
                return f"with {self.kernels}, output {number} is not what its operators give one by one"
        # The file is now known to be the lowered graph, which must in turn be the student.
        return replace(outcome, actual=tensors_in(outcome.call.dry_run(lowered))).beyond_ties()

    def _step(self, codes: dict[int, Tensor], graph: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> Any:
        """Evaluates a node, and goes on from the file's tensor wherever that is close enough."""
        expected = analysis.evaluate(graph, node, values)
        value = self.written.translation.rounded.get(node)
        if value is None:
            return expected
        actual = _values_of(codes[value.index], value)
        source = Op(graph, node.all_input_nodes[0])
        allowed = _ALLOWED_STEPS
        if source.kind == "resize" and not keeps_grid(source) and self.kernels != XNNPACK:
            allowed += 255 * sum(value.shape[2:]) / 2 ** (_RATIO_BITS + 1)
        steps = float((actual - expected).abs().max()) / value.grid.scale
        if not steps < allowed:
            name = getattr(source.module, "name", source.name)
            raise _Fault(f"`{name}` is off by {steps:.0f} steps of its grid")
        return actual


def _values_of(codes: Tensor, value: Value) -> Tensor:
    codes = codes.reshape(value.sizes()).permute([value.order.index(axis) for axis in range(len(value.order))])
    return (codes.float().contiguous() - value.grid.zero_point) * value.grid.scale
