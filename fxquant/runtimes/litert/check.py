"""Checks a file in LiteRT, op by op.

Kernels round a few values the other way, and in a deep model that grows as large as a fault. So a twin of the file
gives every tensor, and each op of the student must agree to one step on the file's own inputs to it. The file must
then give what its twin does.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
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
from fxquant.runtimes.litert.tensors import Grid
from fxquant.runtimes.litert.translation import Translation

XNNPACK = "XNNPACK"
RESOLVERS = {XNNPACK: "AUTO", "the built-in kernels": "BUILTIN_WITHOUT_DEFAULT_DELEGATES"}
"""LiteRT's name for each set of kernels."""
MICRO = "TFLite Micro"

_ALLOWED_STEPS = 1.5
"""A rounding that falls the other way is one step of the grid, and a fault is at least two."""
_ALLOWED_WIDE_STEPS = 8.0
"""A kernel on int16 cuts its multiplier to 15 bits, and float32 itself is near the end of its precision there."""
_ALLOWED_BY_TABLES = 256.0
"""On int16, a function comes from a table of 512 straight pieces. It may be off by one step of an int8 grid."""
_BY_TABLES = ("sigmoid", "tanh", "exp", "log", "gelu", "rsqrt")
_LEAST_WEIGHT_STEPS = 2
"""The table of the int16 softmax ends at this many steps, which each low logit of a row takes from the largest."""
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
    resolver = run.MICRO if kernels == MICRO else RESOLVERS[kernels]
    loaded = isolation.on_tensors(isolation.start(run.load, content, resolver, as_codes, threads))
    turned = run.turned_inputs(content, channels_last)

    def in_torchs_layout(tensors: list[Tensor]) -> list[Tensor]:
        inputs = []
        for x, is_turned in zip(tensors, turned, strict=True):
            x = x.float() if x.is_floating_point() else x
            inputs.append((x.permute(run.TO_CHANNELS_LAST) if is_turned else x).contiguous())
        outputs = loaded(inputs)
        if as_codes or not channels_last:
            return outputs
        return [y.permute(run.TO_CHANNELS_FIRST) if y.dim() == 4 else y for y in outputs]

    return in_torchs_layout


def find_problem(draft: Draft, sets_of_kernels: Iterable[str]) -> str | None:
    for kernels in sets_of_kernels:
        comparison = _OpByOp(draft.notes, kernels)
        if problem := draft.find_problem(MICRO if kernels == MICRO else "LiteRT", comparison.load, comparison):
            return problem
    return None


class _Fault(Exception):
    """Ends the run of the student at the first op that differs."""


class _OpByOp:
    def __init__(self, written: Written, kernels: str) -> None:
        self.written = written
        self.kernels = kernels
        translation = written.translation
        rounded = [value.index for value in translation.rounded.values() if not value.is_float]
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
        if problem := self._why_not_its_twin(outcome, tensors_in(step_by_step)):
            return f"with {self.kernels}, {problem}"
        # The file is now known to be the lowered graph, which must in turn be the student.
        return replace(outcome, actual=tensors_in(outcome.call.dry_run(lowered))).beyond_ties()

    def _why_not_its_twin(self, outcome: Outcome, step_by_step: list[Tensor]) -> str | None:
        translation = self.written.translation
        has_float_ops = any(value.is_float for value in translation.rounded.values())
        for number, (want, got) in enumerate(zip(step_by_step, outcome.actual, strict=True)):
            grid = translation.file.tensors[translation.outputs[number]].grid
            if _agree(want, got, grid):
                continue
            if has_float_ops:  # XNNPACK fuses float ops otherwise in the twin, and that flips roundings.
                return replace(outcome, expected=step_by_step).beyond_arithmetic()
            return f"output {number} differs from what the file's operators give when run one by one"
        return None

    def _step(self, codes: dict[int, Tensor], graph: fx.GraphModule, node: fx.Node, values: dict[str, Any]) -> Any:
        """Evaluates a node, and goes on from the file's tensor wherever that is close enough."""
        value = self.written.translation.rounded.get(node)
        if value is None:
            return analysis.evaluate(graph, node, values)
        source = Op(graph, node.all_input_nodes[0])
        unrounded = analysis.value_of(graph, source.node, values)
        if value.is_float:
            given = self.written.translation.given_on.get(node, value.grid)
            return given.values_of(given.codes_of(unrounded))
        actual = _values_of(codes[value.index], value)
        # Where the student divides by zero, any answer is as good as another.
        errors = (actual - analysis.evaluate(graph, node, values)).abs().where(unrounded.isfinite(), 0)
        if not (errors < self._allowed_steps(node, source, value) * value.grid.scale + self._float_error(source)).all():
            name = getattr(source.module, "name", source.name)
            raise _Fault(f"`{name}` is off by {float(errors.max()) / value.grid.scale:.0f} steps of its grid")
        return actual

    def _allowed_steps(self, node: fx.Node, source: Op, value: Value) -> float:
        is_wide = value.grid.dtype == "int16"
        if source.kind == "resize" and not keeps_grid(source) and (is_wide or self.kernels != XNNPACK):
            span = value.grid.highest - value.grid.lowest
            return _ALLOWED_STEPS + span * sum(value.shape[2:]) / 2 ** (_RATIO_BITS + 1)
        if not is_wide:
            return _ALLOWED_STEPS
        if source.kind == "softmax":
            return _ALLOWED_BY_TABLES + value.sizes()[-1] * _LEAST_WEIGHT_STEPS
        is_rounded_by_caller = self.written.translation.given_on.get(node, value.grid).dtype == "int8"
        if source.kind in _BY_TABLES or is_rounded_by_caller:
            return _ALLOWED_BY_TABLES
        return _ALLOWED_WIDE_STEPS

    def _float_error(self, source: Op) -> float:
        """A sum that cancels, as the mean of a norm's result does, may have steps finer than float32's error."""
        summed = self.written.translation.rounded.get(source.operands[0]) if source.kind in ("mean", "sum") else None
        if summed is None or summed.is_float:
            return 0.0
        return _FLOAT_ERROR * summed.grid.scale * (summed.grid.highest - summed.grid.lowest)


def _agree(want: Tensor, got: Tensor, grid: Grid) -> bool:
    """An output of int8 may have been rounded from 16 bits."""
    if not want.is_floating_point():
        return torch.equal(want.long(), got.long())
    allowed = _FLOAT_ERROR * want.abs().max().clamp(min=_LEAST_PEAK)
    is_on_grid = (grid.values_of(grid.codes_of(want)) - want).abs().max() <= allowed
    return bool((got - want).abs().max() <= (allowed if is_on_grid else allowed + grid.scale))


def _values_of(codes: Tensor, value: Value) -> Tensor:
    codes = codes.reshape(value.sizes()).permute([value.order.index(axis) for axis in range(len(value.order))])
    return value.grid.values_of(codes.contiguous())
