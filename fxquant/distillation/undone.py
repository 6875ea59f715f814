"""Tells the user where a training method of their own has had no effect."""

import warnings

from fxquant.distillation.asking import asked_by_optimizer
from fxquant.distillation.job import Distillation
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.trainer import takes_a_rounding
from fxquant.errors import AccuracyWarning
from fxquant.graph.module import Captured
from fxquant.nn.quantizers import quantizers_in

_MOST_LINES = 12  # A deep model has hundreds of blocks, and their lines would bury the first line.


def untrainable_layers(job: Distillation) -> list[str]:
    lines = []
    for op in {op.module: op for op in job.solvable}.values():
        if op.module not in job.layer_calls:
            lines.append(f"`{op.name}`: a recurrent layer is only solved")
        elif job.layer_calls[op.module] > 1:
            lines.append(f"`{op.name}`: a layer that is called more than once is only solved")
        elif job.options.rounding is not None and not takes_a_rounding(op.module):
            lines.append(f"`{op.name}`: its own quantizer rounds its weights, in place of the rounding")
    return lines


def warn_of_undone(student: Captured, options: DistillOptions, lines: list[str]) -> None:
    """Each line names a part of the student, and says why it is untrained. The stock method may go unmentioned."""
    own = [name for name in ("rounding", "optimizer", "loss") if getattr(options, name) is not None]
    if any(quantizer.scheme.quantizer is not None for quantizer in quantizers_in(student)):
        own.append("quantizer")
    if not own or not lines:
        return
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], f"and {len(lines) - _MOST_LINES} more"]
    first = f"Training with your {' and '.join(own)} has had no effect on these parts of the student:"
    message = "\n  ".join([first, *lines])
    if options.optimizer is not None and "rates" not in asked_by_optimizer(options.optimizer):
        message += (
            "\nA block's parameters differ widely in size. Give your optimizer= function an argument named `rates`, "
            "and it receives a learning rate for each parameter"
        )
    warnings.warn(message, AccuracyWarning, stacklevel=2)
