"""The loss that a student trains on: the user's own, or else the labels' and the teacher's."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.algorithms.kinds import CLASSES, Kind
from fxquant.algorithms.metrics import squared_error
from fxquant.errors import AccuracyWarning, ConfigError, DataError, ModelError
from fxquant.finetuning.data import Reader
from fxquant.finetuning.numbering import Answer, answers_in, why_misnumbered
from fxquant.graph.calls import Call
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, first_float
from fxquant.graph.trees import describe, map_tensors, named_tensors, without_caches
from fxquant.running.outputs import stored_kind
from fxquant.running.ranks import Ranks
from fxquant.tracing.source_lines import warn

TaskLoss = Callable[[Any, Any], Tensor]
"""It takes what the student returns, and the batch as the data gave it."""

_TEMPERATURE = 2.0
_TEACHER_SHARE = 0.6  # Of the loss on class logits. The labels have the rest.
IGNORED_LABEL = -100  # torch and transformers give this label to padding.
_LABEL_NAMES = ("labels", "label", "targets", "target", "y")
_SUM_TOLERANCE = 1e-2  # Probabilities add up to one within this, even in half precision.


class Lesson(NamedTuple):
    """One batch, with all that its loss needs but the student's outputs."""

    batch: Any
    call: Call
    labels: Tensor | None
    answers: dict[str, Tensor]
    """The teacher's float outputs by name."""


class Terms(NamedTuple):
    loss: Tensor
    from_teacher: Tensor | None = None
    """How far the outputs are from the teacher's, whatever the labels say."""
    accuracy: Tensor | None = None
    """The share of the labels that the student gets right."""
    from_labels: Tensor | None = None
    """The cross-entropy of the labels."""


class Objective:
    def __init__(self, teacher: nn.Module, student: Captured, reader: Reader, own: TaskLoss | None) -> None:
        self.teacher, self.student, self.reader, self.own = teacher, student, reader, own
        self.device = first_float(student).device
        self.is_causal = any(map(is_causal, teacher.modules()))
        self._has_warned = False
        self._uses_labels = True

    def lesson(self, batch: Any, index: int = 0) -> Lesson:
        call = self.reader(batch, index)
        if self.own:
            _check_takes(self.own, batch)
            return Lesson(map_tensors(lambda x: x.to(self.device), batch), call, None, {})
        with torch.no_grad():
            answers = _float_outputs(call.on(self.teacher))
        return Lesson(batch, call, self._labels_in(batch, call) if self._uses_labels else None, answers)

    def check_numbering(self, batches: Iterable[Any], ranks: Ranks) -> None:
        """If the labels of these batches do not match the model's classes, no later lesson has labels."""
        if self.own:
            return
        own: dict[float, Answer] = {}
        for index, batch in enumerate(batches):
            lesson = self.lesson(batch, index)
            outputs = {name: (x, x) for name, x in lesson.answers.items()}
            if lesson.labels is None or (classified := self._classified(outputs, lesson.labels)) is None:
                break
            own |= answers_in(*_as_rows(*outputs[classified], lesson.labels)[1:])
        everyones = {key: answer for each in ranks.gather(own) for key, answer in each.items()}
        if evidence := why_misnumbered(list(everyones.values())):
            self._uses_labels = False
            message = (
                f"the labels seem to number the classes differently from the model: {evidence}. So the student learns "
                "from the model alone. Renumber the labels, or give loss= to train on them as they are"
            )
            warn(message, AccuracyWarning)

    def terms(self, student: nn.Module, lesson: Lesson) -> Terms:
        result = lesson.call.on(student)
        if self.own:
            return Terms(_checked(self.own(result, lesson.batch)))
        outputs = self._paired(_float_outputs(result), lesson.answers)
        classified = None if lesson.labels is None else self._classified(outputs, lesson.labels)
        kinds = {name: stored_kind(self.student, name) for name in outputs}
        losses = {
            name: _imitation(x, answer, kinds[name]) for name, (x, answer) in outputs.items() if name != classified
        }
        from_teacher = sum(losses.values(), torch.zeros((), device=self.device))
        if classified is None or lesson.labels is None:
            return Terms(from_teacher, from_teacher)

        logits, answers, labels = _as_rows(*outputs[classified], lesson.labels)
        counted = labels != IGNORED_LABEL
        count = counted.sum().clamp(min=1)
        from_labels = F.cross_entropy(logits, labels, reduction="sum") / count
        from_teacher = from_teacher + _divergence(logits, answers)
        loss = _TEACHER_SHARE * from_teacher + (1 - _TEACHER_SHARE) * from_labels
        return Terms(loss, from_teacher, (logits.argmax(1) == labels).sum() / count, from_labels)

    def _paired(self, outputs: dict[str, Tensor], answers: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """Each of the student's outputs with the teacher's."""
        if outputs.keys().isdisjoint(answers):  # In train mode, some models return more beside their usual output.
            outputs = dict(zip(answers, outputs.values(), strict=False))
        pairs = {name: (x, answers[name]) for name, x in outputs.items() if name in answers}
        pairs = {name: pair for name, pair in pairs.items() if pair[0].shape == pair[1].shape}
        if not pairs:
            raise ModelError(
                "the student and the model share no float output of the same name and shape. If the student was made "
                "from this model, give loss=, or quantize the part of the model before its argmax or NMS"
            )
        return pairs

    def _labels_in(self, batch: Any, call: Call) -> Tensor | None:
        """The integers after the inputs, or under one of the usual names."""
        if isinstance(batch, Mapping):
            inputs = {*self.reader.names[: len(call.args)], *call.kwargs} - {"labels"}
            found = next((batch[name] for name in _LABEL_NAMES if name in batch and name not in inputs), None)
        elif isinstance(batch, tuple | list):
            inputs_count = len(call.args) + len(call.kwargs)
            is_one_input = bool(call.args) and isinstance(call.args[0], tuple | list) and isinstance(batch[0], Tensor)
            found = batch[inputs_count] if len(batch) > inputs_count and not is_one_input else None
        else:
            found = None
        if found is None:
            return None
        if isinstance(found, np.ndarray) or (isinstance(found, list | tuple) and all(type(x) is int for x in found)):
            found = torch.as_tensor(found) if np.asarray(found).dtype.kind in "iu" else found
        if not isinstance(found, Tensor) or found.is_floating_point() or found.dtype == torch.bool:
            self._warn_unused("are not a tensor of integers")
            return None
        return self._shifted(found.to(self.device, torch.long), call)

    def _shifted(self, labels: Tensor, call: Call) -> Tensor:
        """transformers gives a causal model its own tokens as labels, of which each position must predict the next."""
        tokens = call.kwargs.get("input_ids", call.args[0] if call.args else None)
        if not self.is_causal or not isinstance(tokens, Tensor) or tokens.shape != labels.shape:
            return labels
        if not ((labels == tokens) | (labels == IGNORED_LABEL)).all():
            return labels
        return F.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)

    def _classified(self, outputs: dict[str, tuple[Tensor, Tensor]], labels: Tensor) -> str | None:
        """The name of the output whose classes the labels count."""
        fitting = [name for name, (x, _) in outputs.items() if _class_axis(x, labels) is not None]
        kinds = {name: stored_kind(self.student, name) for name in fitting}
        fitting = [name for name in fitting if kinds[name].are_logits] or [
            name for name in fitting if kinds[name].name == "values"
        ]
        if len(fitting) != 1:
            found = "several outputs" if fitting else "no output's logits"
            self._warn_unused(f"have the shape {list(labels.shape)}, which fits {found}")
            return None
        logits = outputs[fitting[0]][0]
        classes = logits.shape[_class_axis(logits, labels) or -1]
        wrong = labels[((labels < 0) | (labels >= classes)) & (labels != IGNORED_LABEL)]
        if len(wrong):
            raise DataError(
                f"the data has the label {int(wrong[0])}, but `{fitting[0]}` has {classes} classes. "
                f"Set a label that should be ignored to {IGNORED_LABEL}, or give loss="
            )
        return fitting[0]

    def _warn_unused(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"the labels {reason}, so the student learns from the model alone. To use them, give loss="
            warn(message, AccuracyWarning)


def is_causal(model: Any) -> bool:
    """Whether this is a model of transformers that predicts each next token."""
    if not hasattr(model, "can_generate") or not hasattr(model, "config"):
        return False
    return model.can_generate() and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def _float_outputs(result: Any) -> dict[str, Tensor]:
    """A model of transformers that is given labels also returns its loss, which is nothing to imitate."""
    outputs = named_tensors(without_caches(result), "output")
    return {name: x for name, x in outputs.items() if x.is_floating_point() and name != "output.loss"}


def _check_takes(loss: TaskLoss, batch: Any) -> None:
    """torch's own losses take a target, which a batch is only if it is one tensor, as for an autoencoder."""
    if not isinstance(batch, Tensor) and str(getattr(loss, "__module__", "")).startswith(("torch.nn.", "torch._C")):
        raise ConfigError(
            f"loss(outputs, batch) gets the whole batch, which is {describe(batch)}, but torch's losses take a target. "
            "Pick that out, as in loss=lambda outputs, batch: criterion(outputs, batch[1])"
        )


def _checked(loss: Any) -> Tensor:
    if loss is None:
        raise ConfigError(
            "loss(outputs, batch) must return a tensor of one number, not None. A student has no `outputs.loss` unless "
            "its example had labels, so compute the loss from the logits, or leave out loss="
        )
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError(f"loss(outputs, batch) must return a tensor of one number, not {describe(loss)}")
    return loss.reshape(())


def _class_axis(logits: Tensor, labels: Tensor) -> int | None:
    """The axis of the logits that the labels lack, or have with a size of one."""
    if logits.dim() < 2:
        return None
    for axis in (CLASSES.class_axis(logits), -1, 1):
        others = list(logits.movedim(axis, -1).shape[:-1])
        given = labels.squeeze(axis) if labels.dim() == logits.dim() else labels
        if list(given.shape) == others and logits.shape[axis] > 1:
            return axis
    return None


def _as_rows(logits: Tensor, answers: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A row of the student's and of the teacher's logits for each label. A model may end in a softmax."""
    kind = CLASSES.along(_class_axis(logits, labels) or -1)
    logits, answers = widened(kind.as_rows(logits)), widened(kind.as_rows(answers))
    if answers.min() >= 0 and ((answers.sum(1) - 1).abs() < _SUM_TOLERANCE).all():
        tiny = torch.finfo(logits.dtype).eps
        logits, answers = (logits.clamp(min=0) + tiny).log(), (answers + tiny).log()
    return logits, answers, labels.flatten()


def _divergence(logits: Tensor, answers: Tensor) -> Tensor:
    """Knowledge distillation (Hinton et al., 2015), on rows of logits. A masked class adds nothing."""
    exact, own = ((x / _TEMPERATURE).log_softmax(1) for x in (answers, logits))
    differences = (exact - own).where(exact > -torch.inf, 0)
    return _TEMPERATURE**2 * (exact.exp() * differences).sum(1).mean()


def _imitation(x: Tensor, answer: Tensor, kind: Kind) -> Tensor:
    if not kind.are_logits or not answer.numel():
        return squared_error(x, answer)
    return _divergence(widened(kind.as_rows(x)), widened(kind.as_rows(answer)))
