"""The backward pass of a training step, which all ranks take together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxquant.graph.layers import widened
from fxquant.running.ranks import Ranks


def backward_on_all_ranks(loss: Tensor, tensors: Sequence[Tensor], ranks: Ranks) -> None:
    """Set each tensor's `grad` to the gradient of the sum of all ranks' losses.

    With one rank, a tensor that the loss does not depend on gets None. With more, it gets zeros.
    """
    for tensor in tensors:
        tensor.grad = None
    if loss.requires_grad:
        loss.backward(inputs=tensors)
    if ranks.size == 1 or not tensors:
        return
    gradients = [dense_gradient(tensor) for tensor in tensors]
    # One exchange of all the gradients takes far less time than one for each.
    total = torch.cat([widened(x).flatten().to(gradients[0].device) for x in gradients])
    ranks.add_up(total)
    for tensor, gradient, part in zip(tensors, gradients, total.split([x.numel() for x in tensors]), strict=True):
        tensor.grad = gradient.copy_(part.view(tensor.shape))


def dense_gradient(tensor: Tensor) -> Tensor:
    """Its `grad`, or zeros if it has none. A sparse embedding's gradient is filled in."""
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
