"""`finetune`, from the caller's arguments to the verdict."""

import logging
import math
import warnings
from typing import Any

import torch
from torch import nn

from fxquant.accuracy.scoring import (
    Evaluate,
    is_clearly_above,
    require_higher_is_better,
    ruined_score,
    score,
    score_or_nan,
    watched,
)
from fxquant.errors import AccuracyWarning, ConfigError, ModelError
from fxquant.finetuning.checkpoint import Checkpoint
from fxquant.finetuning.data import Reader, TrainingData
from fxquant.finetuning.loaders import IndexedData, is_indexed
from fxquant.finetuning.objective import Objective, TaskLoss
from fxquant.finetuning.run import Run
from fxquant.finetuning.streams import StreamedData
from fxquant.finetuning.training import Training
from fxquant.finetuning.verdict import by_held_out, by_score
from fxquant.graph.copying import clone
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, first_float
from fxquant.graph.state import isolated, require_module, unwrap
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import fingerprint
from fxquant.nn.quantizers import why_uncalibrated
from fxquant.running.ranks import Ranks
from fxquant.tensor_files import FilePath
from fxquant.workflow import model_like, require_student

_log = logging.getLogger("fxquant")


def finetune(
    model: nn.Module,
    student: nn.Module,
    data: Any,
    steps: int = 1000,
    loss: TaskLoss | None = None,
    evaluate: Evaluate | None = None,
    *,
    checkpoint: FilePath | None = None,
) -> Captured:
    """Train a copy of a quantized model, with quantization-aware training (QAT), and return it in eval mode.

    The default loss pulls the student's outputs towards the model's, and adds a cross-entropy where there are labels.
    If training gives no clear gain, the result is an unchanged copy, and an `AccuracyWarning` gives the figures.

    Args:
        model: the float model, which is the teacher. It is not changed.
        student: the quantized model that `quantize` returned. It is not changed.
        data: batches like the example, with labels or without: a list, a `DataLoader` or any iterator.
            Integer labels follow the inputs, or are a dict's `"labels"`. They may be per sample, token or pixel, and
            -100 is ignored. A causal model's labels that equal its `input_ids` are shifted by one.
        steps: how many batches to train on. The data is repeated as often as that takes.
        loss: `loss(outputs, batch)`, in place of the default loss.
        evaluate: `evaluate(student)`, a number that is higher for a better student. It decides whether the result is
            kept. Without it, some of `data` is held out to decide.
        checkpoint: a folder for the state of training. The same call resumes an interrupted run from there.
            An iterator cannot be compared with the earlier run's, so use a new folder for a new iterator's data.
    """
    _check_arguments(steps, loss, evaluate)
    with isolated(seed=0), torch.enable_grad():
        ranks = Ranks.of_all_ranks()
        given = _calibrated_copy(student)
        if len(set(ranks.gather(_digest_of(given) if ranks.size > 1 else None))) > 1:
            raise ModelError("the ranks have different students; quantize on all ranks together, or load one file")
        teacher = _teacher_beside(model, given)
        objective = Objective(teacher, given, Reader(teacher, given), loss)
        source: TrainingData
        if is_indexed(data):
            source = IndexedData(data, steps, evaluate is None, ranks)
        else:
            source = StreamedData(data, objective.reader, steps, evaluate is None, ranks)
        before = _first_score(watched(evaluate, student, "student"), given, teacher, ranks) if evaluate else 0.0

        saved = None if checkpoint is None else Checkpoint(checkpoint, _settings(objective, source, steps), ranks)
        trained = clone(given)
        samples = min(ranks.gather(source.samples))
        training = Training(trained, objective, steps, samples, ranks)
        with training.running():
            Run(training, source, saved).to_the_end()
        training.finish()
        info_of(trained).scores = None  # They are those of the student before training.

        if evaluate:
            verdict = by_score(before, score(evaluate, trained, ranks))
        else:
            verdict = by_held_out(given, trained, source.held_out(), objective, ranks)
    if verdict.is_better:
        _log.info("finetune: %s", verdict.figures)
        return trained
    message = f"training gave no clear gain, so the student is returned as it was: {verdict.figures}"
    warnings.warn(message, AccuracyWarning, stacklevel=2)
    return given


def _check_arguments(steps: Any, loss: Any, evaluate: Any) -> None:
    if not isinstance(steps, int) or isinstance(steps, bool) or steps < 1:
        raise ConfigError(f"steps must be a whole number above 0, not {steps!r}")
    for name, function in {"loss(outputs, batch)": loss, "evaluate(student)": evaluate}.items():
        if function is not None and not callable(function):
            raise ConfigError(f"{name} must be a function, not {function!r}")


def _first_score(evaluate: Evaluate, student: Captured, teacher: nn.Module, ranks: Ranks) -> float:
    """The student's score before training. It raises if `evaluate` could not judge the result."""
    result = score(evaluate, student, ranks)
    if math.isnan(result):
        raise ConfigError("evaluate(student) gave NaN before any training, so it cannot judge the result")
    ruined = ruined_score(evaluate, student, ranks)
    if is_clearly_above(ruined, result):  # Rounding may have ruined the student too, so the float model decides.
        in_float = score_or_nan(evaluate, teacher, ranks)
        require_higher_is_better(ruined, result if math.isnan(in_float) else in_float)
    return result


def _calibrated_copy(student: nn.Module) -> Captured:
    result = clone(require_student(unwrap(student))).eval()
    if reason := why_uncalibrated(result):
        raise ModelError(f"the student cannot be trained, since {reason}")
    result.zero_grad()
    return result


def _teacher_beside(model: nn.Module, student: Captured) -> nn.Module:
    """A copy in eval mode, on the student's device."""
    require_module(model)
    teacher = set_mode(clone(model_like(student, model)), False).to(first_float(student).device)
    convs = nn.ModuleList(module for module in teacher.modules() if type(module) is nn.Conv2d)
    if convs and first_float(student).is_cpu and student.example:
        convs.to(memory_format=torch.channels_last)
        if not student.example.is_accepted_by(teacher):  # Channels-last is faster, but a model's `view` may refuse it.
            convs.to(memory_format=torch.contiguous_format)
    return teacher


def _digest_of(student: nn.Module) -> str:
    frozen = [not x.requires_grad for x in student.parameters()]
    return fingerprint([*student.parameters(), *student.buffers(), torch.tensor(frozen)])


@torch.no_grad()
def _settings(objective: Objective, source: TrainingData, steps: int) -> list[Any]:
    """What makes a checkpoint this run's. The loss and the teacher are known by the loss of one batch."""
    settings: list[Any] = [_digest_of(objective.student), steps, source.holds_out, objective.own is None]
    if known := source.known():
        loss = objective.terms(objective.student, objective.lesson(known.batch)).loss
        settings += [known.digest, f"{float(loss):.3g}"]
    return settings
