"""The passes that let a user's own passes change what the model computes, and that win back what those lose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fxquant.accuracy.teacher import why_outputs_differ_in_form
from fxquant.accuracy.tying import tie
from fxquant.distillation.recovery import recover
from fxquant.errors import ConfigError, PassError
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.passes.additions import absorb_additions
from fxquant.passes.base import Pass
from fxquant.passes.distill import Distill
from fxquant.passes.pipeline import Pipeline
from fxquant.running.batches import Batches

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Transform(Pipeline, tends_shapes=True):
    """The pipeline that runs the `passes=` of `quantize`. Its passes count as inexact, and are not verified.

    They may change the values of the outputs and the shapes of inner tensors. The outputs must keep their structure
    and their shapes, or they could not be compared with the model's.
    """

    users_model: nn.Module | None = None
    """The module that the graph was captured from. An edit of it would change the teacher, and miss the student."""

    def __init__(self, *passes: Pass | Callable[[Any], Any]) -> None:
        super().__init__(*passes)

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return False

    def apply(self, model: Captured) -> Captured:
        example = model.example
        if example is None:
            return self._transformed(model)
        before = example.dry_run(model)
        model = self._transformed(model)
        if problem := why_outputs_differ_in_form(before, example.dry_run(model)):
            raise PassError(f"after {self}, the model gives {problem}; only the values of its outputs may change")
        return model

    def _transformed(self, model: Captured) -> Captured:
        before = _summary_of(self.users_model)
        model = super().apply(model)
        absorb_additions(model)
        after = _summary_of(self.users_model)
        if changed := [name for name in before | after if before.get(name) != after.get(name)]:
            raise PassError(
                f"{self} changed `{changed[0]}` of your model, which is the teacher. A pass must edit the graph that "
                "it is given, as in `graph.get_submodule(name)`. Build or load the model again"
            )
        return model

    def __repr__(self) -> str:
        return f"Transform({', '.join(map(repr, self.passes))})"


def _summary_of(model: nn.Module | None) -> dict[str, object]:
    """By name, something cheap that changes when a module is replaced or a parameter is edited."""
    if model is None:
        return {}
    summary: dict[str, object] = {name: type(module) for name, module in model.named_modules()}
    for name, x in model.named_parameters():
        if not is_lazy(x) and not x.is_meta and x.dtype in _SUMMABLE:
            summary[name] = x.shape, str(x.detach().sum().item())  # As text, NaN equals itself.
    return summary


class Tie(Pass, tends_shapes=True):
    """Record which tensors of the student still correspond to tensors of the float model, after your own passes.

    A tensor is *tied* if it equals a tensor of the model, up to an error. Values are compared on `data`, or else on the
    example. An error and a small change of basis look alike, so a trial tells them apart: the model's tensor is put in
    the student's place, and if the next tied tensors then come nearer to the model's, the difference was an error.
    A tensor that is later written through a view is never tied.

    Blocks are trained toward the model's tensors, and so end at tied tensors. In a long stretch without a tie, such as
    a rotated residual stream, blocks aim at what the student's float form makes of the last tied tensors.
    """

    judges = needs_original = True

    def __init__(self, data: Any = None) -> None:
        self.data = None if data is None else Batches.of(data)

    def apply(self, model: Captured) -> Captured:
        tie(model, _original_of(self), self.data)
        return model


class Recover(Distill, tends_shapes=True):
    """Win back the accuracy that lossy passes cost, by fitting the student's float weights to the model.

    Each layer in turn is solved by ridge regression: from the inputs that it now gets, it should give the model's tied
    tensor. A layer that ends a residual branch also makes up for the error of the skip path, and a layer without a
    bias may get one. Each step is kept only if it is better on held-out samples. Pruned weights stay zero.

    A layer that is called twice, or shares its weights, is not fitted. Of a very wide layer, only the bias is solved.
    This pass is a `Distill`, so `Pipeline.without(Distill)` leaves it out too.

    Args:
        data: batches of inputs, as for `quantize`.
        may_train: whether to train the weights too, if the regression leaves much of the loss. A very large model,
            or one in half precision, is never trained.
    """

    exact = False
    needs_original = True

    def __init__(self, data: Any, *, may_train: bool = True) -> None:
        super().__init__(data)
        self.may_train = may_train

    def apply(self, model: Captured, teacher: Any = None) -> Captured:
        original = _original_of(self)
        if info_of(model).ties is None:
            tie(model, original, self.data)
        recover(model, original, self.data, self.may_train)
        return model

    def __repr__(self) -> str:
        return "Recover()"


def _original_of(step: Pass) -> Captured:
    if step.original is None:
        raise ConfigError(
            f"{step.name} needs the float model to compare with. Run it in the Pipeline that changes the model, "
            f"or name the captured model: {step.name}(data).against(graph)(student)"
        )
    return step.original
