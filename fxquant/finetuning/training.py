"""One student in training: its tensors, their optimizers, and its BatchNorm statistics."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ModelError, unless_out_of_memory
from fxquant.finetuning.fixing import in_turns
from fxquant.finetuning.latent import LatentLayer, latent_layers
from fxquant.finetuning.objective import Lesson, Objective
from fxquant.finetuning.optimizers import Adam, Muon
from fxquant.finetuning.ranges import StackedRanges
from fxquant.finetuning.rates import Rates, size_of
from fxquant.graph.calls import Call
from fxquant.graph.checkpointing import CHECKPOINT
from fxquant.graph.cuda_settings import differentiable_in_eval_mode
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import all_ops
from fxquant.graph.state import preserved
from fxquant.internals.patching import patched
from fxquant.nn import QuantLayer
from fxquant.nn.absorbed import can_measure
from fxquant.nn.layer import is_pruned
from fxquant.running.backward import backward_on_all_ranks, dense_gradient
from fxquant.running.ranks import Ranks

_WARM_UP = 0.03  # Of the steps. The rates then fall to zero along a line.
_LAST_STAGE = 0.1  # In this share of the steps, codes and statistics are final, and biases and scales adapt to them.
_DAMPENING = 0.5  # At the end of its layer's turn, a latent weight is pulled to its code with this share of its rate.
_LEAST_PULL = 0.05  # The pull outlasts the rate by this share of its peak.
_LEAST_SAMPLES = 4  # A smaller batch has no statistics of its own.
# If their own statistics raise the loss by a larger share, the batches are too small, or sorted.
_TOLERATED_RISE = 0.25


class Training:
    """It changes `student`, which is whole again only after `finish`."""

    def __init__(self, student: Captured, objective: Objective, steps: int, samples: int, ranks: Ranks) -> None:
        self.student, self.objective, self.steps, self.ranks = student, objective, steps, ranks
        self.last_stage = steps - round(steps * _LAST_STAGE)
        """The number of steps after which `settle` is due."""
        self.is_live = self.is_settled = False
        rates = Rates(student, steps, samples)
        self.latents = latent_layers(student, rates.freedom)
        self.ranges = StackedRanges(student)
        with_form = {each.layer for each in self.latents}
        self.other_layers = [x for x in student.modules() if isinstance(x, QuantLayer) and x not in with_form]
        self.norms = self._trainable_norms()

        replaced = {x for layer in with_form for x in layer.parameters()}
        by_tensor: dict[Tensor, float | Tensor] = {x: r for x, r in rates.by_parameter().items() if x not in replaced}
        for x in by_tensor:
            if x.dim() > 1 and is_pruned(x):  # A layer or an embedding that stays in float has no mask of its own.
                by_tensor[x] = by_tensor[x] * (x != 0)
        for each in self.latents:
            by_tensor[each.shift] = rates.of_offsets * each.deviation
            by_tensor[each.log_gain] = rates.of_scales if each.layer.norm is None else rates.of_offsets
        by_tensor = {x: rate for x, rate in by_tensor.items() if x.requires_grad}
        if not by_tensor:
            raise ModelError("all of the student is frozen; call requires_grad_(True) on what should train")
        self.adam = Adam(by_tensor)
        self.muons = {x: Muon(x.latent, rates.of_weights(x.layer) * size_of(x.latent)) for x in self.latents}
        self.fixings = in_turns(self.latents, self.last_stage)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the student computes with the forms that train."""
        with ExitStack() as stack:
            stack.enter_context(self.ranges.serving())
            stack.enter_context(differentiable_in_eval_mode(self.student))
            for each in self.latents:
                stack.enter_context(patched(each.layer, "forward", each.forward))
            for layer in self.other_layers:
                stack.enter_context(patched(layer, "is_live", layer.norm in self.norms))
            stack.callback(self.student.eval)
            # Dropout would only add to the noise of rounding, but gradient checkpointing needs train mode.
            is_checkpointed = any(CHECKPOINT in op.node.meta for op in all_ops(self.student))
            self.student.train(info_of(self.student).trainable or is_checkpointed)
            for module in self.student.modules():
                if hasattr(module, "running_var"):
                    module.training = False
            yield

    def try_out(self, lessons: Sequence[Lesson]) -> float:
        """Choose the memory format, and whether norms use each batch's statistics. It gives the loss at the start."""
        start = self._mean_loss(lessons)
        if self.objective.device.type == "cpu":  # Convs are faster in channels-last, which a model's `view` may refuse.
            for each in self.latents:
                each.is_channels_last = True
            is_refused = self._trial_loss(lessons[:1]) is None
            for each in self.latents:
                each.is_channels_last = not is_refused
        if self.norms:
            self.is_live = True
            losses = self.ranks.gather((start, self._trial_loss(lessons)))
            self.is_live = all(
                live is not None and live - frozen <= _TOLERATED_RISE * abs(frozen) for frozen, live in losses
            )
        return start

    def step(self, lesson: Lesson, number: int) -> Tensor:
        """`number` counts from 1. The result is this rank's loss."""
        moving = [] if self.is_settled else [each for each in self.latents if not self._is_fixed(each, number)]
        for each in self.latents:
            each.is_rounded = each not in self.fixings
            each.latent.requires_grad = each in moving  # The backward pass is shorter without the others.
        loss = self._loss(lesson)
        gradients = self._gradients(loss, [*self.adam.tensors, *(each.latent for each in moving)])
        share = min(number / (_WARM_UP * self.steps), 1) * (1 - (number - 1) / self.steps)
        with torch.no_grad():
            self.adam.step([gradients[x] for x in self.adam.tensors], share, number)
            for each in moving:
                self._move_weights(each, gradients[each.latent], share, number)
        return loss.detach()

    @torch.no_grad()
    def measure_statistics(self, calls: Iterable[Call]) -> None:
        """A running mean belongs to the codes of earlier steps, so it is measured again with the final codes."""
        self.ranges.refresh()
        with ExitStack() as stack:
            for norm in self.norms:
                stack.callback(setattr, norm, "momentum", norm.momentum)
            for count, call in enumerate(filter(self._has_statistics, calls), 1):
                for norm in self.norms:
                    norm.training, norm.momentum = True, 1 / count  # The result is the plain mean over the calls.
                call.on(self.student)
        statistics = [x for norm in self.norms for x in (norm.running_mean, norm.running_var)]
        self.ranks.add_up(*statistics)
        for x in statistics:
            x /= self.ranks.size

    def settle(self) -> None:
        """From now on no code changes, and each norm keeps its statistics."""
        self.is_settled = True
        for each in self.latents:
            each.is_settled = True
        for layer in self.other_layers:
            self.adam.stop({layer.layer.weight, *layer.weight_quantizer.parameters()})

    @torch.no_grad()
    def finish(self) -> None:
        for each in self.latents:
            each.write_back(has_new_statistics=self.is_live and each in self.norms)
        if self.ranks.size > 1:  # A module of the user's may keep statistics of this rank's batches.
            self.ranks.follow_first(*(x for x in self.student.buffers() if x.is_floating_point()))

    def tensors(self) -> dict[str, Tensor]:
        """All that a step changes. They are not copies, so a checkpoint can be read into them."""
        own = nn.ModuleList([*self.latents, self.adam, *self.muons.values(), *self.fixings.values()])
        kept = {x for each in self.latents for x in (each.layer.layer.weight, each.layer.weight_quantizer.corrections)}
        found: dict[str, Tensor] = {}
        for prefix, module in (("student", self.student), ("training", own)):
            found |= dict((*module.named_parameters(prefix), *module.named_buffers(prefix)))
        return {name: x.detach() for name, x in found.items() if x not in kept}

    def _is_fixed(self, form: LatentLayer, number: int) -> bool:
        return form in self.fixings and number > self.fixings[form].end

    def _move_weights(self, form: LatentLayer, gradient: Tensor, share: float, number: int) -> None:
        muon, fixing = self.muons[form], self.fixings.get(form)
        if fixing is None:
            muon.step(gradient, share)
            form.restrain(0)
            return
        muon.step(gradient, share, fixing.is_free)
        pull = _DAMPENING * fixing.progress(number) ** 2 * (share + _LEAST_PULL)
        form.restrain(min(pull * muon.rate / form.gap, 1))
        fixing.after_step(number)

    def _loss(self, lesson: Lesson) -> Tensor:
        is_live = self.is_live and not self.is_settled and self._has_statistics(lesson.call)
        for norm in self.norms:
            norm.training = is_live
        self.ranges.refresh()
        return self.objective.terms(self.student, lesson).loss

    def _gradients(self, loss: Tensor, tensors: list[Tensor]) -> dict[Tensor, Tensor]:
        """Summed over the ranks. Neither optimizer heeds the size of a gradient, so that is as good as a mean."""
        if not loss.requires_grad:
            raise ModelError("the loss has no gradient: it is detached, or the outputs come from an argmax or the like")
        backward_on_all_ranks(loss, tensors, self.ranks)
        gradients = {x: dense_gradient(x) for x in tensors}
        for x in tensors:
            x.grad = None
        return gradients

    @torch.no_grad()
    def _mean_loss(self, lessons: Sequence[Lesson]) -> float:
        with preserved([*self.student.modules(), *self.latents]):
            return sum(float(self._loss(lesson)) for lesson in lessons) / len(lessons)

    def _trial_loss(self, lessons: Sequence[Lesson]) -> float | None:
        with unless_out_of_memory():
            return self._mean_loss(lessons)
        return None

    def _has_statistics(self, call: Call) -> bool:
        axes = self.student.batch_axes
        return not axes or call.batch_size(axes) >= _LEAST_SAMPLES

    def _trainable_norms(self) -> list[Any]:
        """The modules that can take their statistics from each batch. A latent layer stands for its norm."""
        in_layers = {layer.norm: layer for layer in self.student.modules() if isinstance(layer, QuantLayer)}
        forms: dict[Any, Any] = {each.layer: each for each in self.latents}
        found = []
        modules: Iterable[tuple[str, Any]] = self.student.named_modules()
        for path, norm in modules:
            if not can_measure(norm) or norm.running_var is None:
                continue
            if path in info_of(self.student).stay_in_eval or not norm.weight.requires_grad:
                continue
            layer = in_layers.get(norm)
            if layer is None or layer.can_go_live:
                found.append(forms.get(layer, norm))
        return found
