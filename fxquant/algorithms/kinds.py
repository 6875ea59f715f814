"""What an output means. Its kind says which errors count, for the loss, for gradients and for the verdict."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fxquant.algorithms.metrics import output_loss, squared_error, without_offset
from fxquant.graph.layers import widened

_MOST_LOGITS = 1 << 23  # So many logits take 32 MB in float32.


@dataclass(frozen=True)
class Kind:
    name: str
    are_logits: bool = False
    """Whether a softmax or a choice follows, to which an offset that all classes share makes no difference."""
    axis: int | None = None
    """The axis of the classes, if it is known to be another than the usual axis."""

    def along(self, axis: int) -> "Kind":
        return replace(self, axis=axis)

    def class_axis(self, x: Tensor) -> int:
        """Classes lie on the last axis, or on axis 1 of an image."""
        if self.axis is not None:
            return self.axis
        return 1 if x.dim() > 3 and self.name != "tokens" else -1

    def as_rows(self, x: Tensor) -> Tensor:
        """`x` with a row of logits for each sample, token or pixel."""
        moved = x.movedim(self.class_axis(x), -1)
        return moved.reshape(-1, moved.shape[-1])

    def sampled(self, x: Tensor) -> Tensor:
        """Some positions of a long text, at even steps back from the last. The logits of all would take gigabytes."""
        if self.name != "tokens" or x.dim() != 3 or x.numel() <= _MOST_LOGITS:
            return x
        step = math.ceil(x.numel() / _MOST_LOGITS)
        return x[:, (x.shape[1] - 1) % step :: step].contiguous()

    def loss(self, student: Tensor, teacher: Tensor) -> Tensor:
        if not self.are_logits or not teacher.dim() or not teacher.numel():
            return squared_error(student, teacher)
        return output_loss(self.as_rows(student), self.as_rows(teacher), ignores_offset=self.name == "tokens")

    def direction(self, y: Tensor) -> Tensor:
        """A random direction. The squared gradients along it estimate how much an error in a tensor would count."""
        if not self.are_logits or not y.dim():
            return torch.randn_like(y)
        axis = self.class_axis(y)
        if self.name != "tokens":
            return without_offset(torch.randn_like(y), axis)
        # Of a vocabulary only the likely tokens count, each as much as it does in the KL divergence.
        probabilities = widened(y).softmax(axis)
        noise = probabilities.sqrt().mul_(torch.randn_like(probabilities))
        return noise.addcmul_(probabilities, noise.sum(axis, keepdim=True), value=-1).mul_(y.shape[axis] ** 0.5)


VALUES = Kind("values")
EMBEDDING = Kind("embedding")
CLASSES = Kind("classes", are_logits=True)
TOKENS = Kind("tokens", are_logits=True)
KINDS = {kind.name: kind for kind in (VALUES, CLASSES, TOKENS, EMBEDDING)}
