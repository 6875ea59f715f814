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
    """Compare a student with its float model, output by output and layer by layer.

    Args:
        model: the float model that the student was made from.
        student: the quantized model.
        data: batches like those for `quantize`. Give other samples than the calibration data, which score too well.
        metrics: your own measures by name. Each is called as `metric(student_output, model_output)`, and averaged
            over the batches.
        data_name: what the report calls the data, such as `"validation images"`.
        rules: needed only for a trained student that a release before 0.10 made with rules of your own.
        output_kinds: what the outputs mean, as for `quantize`. By default, the kinds that the student has stored.
    """
    with Batches.opened(data, split=False, only_judges=True) as batches, isolated(seed=0):
        working = working_student(student, batches, output_kinds)
        teacher = teacher_of(model, working, rules, data=batches)
        return measure(working, teacher, batches, metrics or {}, type(unwrap(model)).__name__, data_name)


__all__ = ["DecisionRow", "LayerRow", "OutputRow", "Report", "report"]
