"""What was quantized and how well, and what was left in float and why."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx, nn

from fxquant.accuracy import DecisionRow, LayerRow, OutputRow, Report, measure
from fxquant.accuracy.evidence import OutputKinds
from fxquant.accuracy.tally import Metric
from fxquant.graph.state import isolated, unwrap
from fxquant.patterns import Rule
from fxquant.running.batches import Batches
from fxquant.workflow import teacher_of, working_student


def report(
    model: nn.Module,
    student: fx.GraphModule,
    data: Any,
    *,
    metrics: Mapping[str, Metric] | None = None,
    data_name: str = "",
    rules: Iterable[Rule] = (),
    output_kinds: OutputKinds = None,
) -> Report:
    """Compare `student` with `model` on `data`, which should not be what it was quantized on.

    Args:
        metrics: by name, functions of one output of the student and of the model, averaged over the batches.
        data_name: how the report speaks of the data, such as `"validation images"`.
        rules: as for `distill`.
        output_kinds: as for `quantize`. By default they are those that the student has stored.
    """
    with Batches.opened(data, split=False, only_judges=True) as batches, isolated(seed=0):
        working = working_student(student, batches, output_kinds)
        teacher = teacher_of(model, working, rules, data=batches)
        return measure(working, teacher, batches, metrics or {}, type(unwrap(model)).__name__, data_name)


__all__ = ["DecisionRow", "LayerRow", "OutputRow", "Report", "report"]
