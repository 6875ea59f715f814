"""Mixtures whose experts are a list of modules, as in transformers 4. Their Python loops over the experts:

    for expert in reached.nonzero():
        slots, tokens = torch.where(mask[expert])
        result.index_add_(0, tokens, self.experts[expert](x[tokens]) * weights[tokens, slots, None])

A graph cannot hold that loop, since the values decide how often it runs. So for a trace, `nonzero` names every expert
and `where` every token, and each expert lies between a `Dispatch` and a `Combine`, which leave out the other tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.errors import unless_out_of_memory
from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.editing import swap_modules
from fxquant.graph.module import shallow_copy
from fxquant.graph.routing import Combine, Dispatch, runs_every_token
from fxquant.internals.torch import child_dict, has_hooks, is_scripted

_TOKENS_PER_EXPERT = 4  # With so many made-up tokens, most experts get some, and none gets all.


def unroll_expert_loops(model: nn.Module) -> None:
    """A block whose loop is of another kind is left as it is."""
    for block in [module for module in model.modules() if module is not model and _has_listed_experts(module)]:
        for token_axis in (1, 0):
            unrolled = UnrolledMixture.of(block, token_axis)
            if _agree(block, unrolled):
                swap_modules(model, {block: unrolled})
                break


def _has_listed_experts(block: nn.Module) -> bool:
    if is_scripted(block) or isinstance(block, (UnrolledMixture, torch.fx.GraphModule)) or has_hooks(block):
        return False
    experts = child_dict(block).get("experts")
    return isinstance(experts, (nn.ModuleList, nn.ModuleDict)) and len(experts) > 1 and not has_hooks(experts)


class UnrolledMixture(nn.Module):
    """Has the children and the attributes of the model's block, and runs the code of that block's class."""

    block_class: type[nn.Module]
    token_axis: int
    """Of the mask that says which tokens one expert gets."""
    dispatch: Dispatch
    combine: Combine

    @staticmethod
    def of(block: nn.Module, token_axis: int) -> "UnrolledMixture":
        result: Any = shallow_copy(block, UnrolledMixture)
        result.block_class, result.token_axis = type(block), token_axis
        result.dispatch, result.combine = Dispatch().eval(), Combine().eval()
        return result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        block = _view(self, self.block_class)
        if not runs_every_token():
            return block.forward(*args, **kwargs)
        listed = child_dict(self)["experts"]
        experts = child_dict(block)["experts"] = _view(listed, type(listed))
        with _EveryToken(self.token_axis) as loop:
            for name, expert in listed.named_children():
                if list(expert.parameters()):
                    child_dict(experts)[name] = _RoutedExpert(expert, self, loop)
            result = block.forward(*args, **kwargs)
        if not loop.has_routed:
            raise ValueError("no expert was chosen by a mask")
        return result


def _view(module: nn.Module, cls: type[nn.Module]) -> nn.Module:
    """A copy that runs the code of `cls`. A tracer puts a `forward` on each module, which would lead back to it."""
    result = shallow_copy(module, cls)
    vars(result).pop("forward", None)
    return result


class _EveryToken(TorchFunctionMode):
    def __init__(self, token_axis: int) -> None:
        super().__init__()
        self.slot_axis = 1 - token_axis
        self.is_sent: Tensor | None = None
        """`[tokens, 1]`: whether the next expert to be called gets a token."""
        self.has_routed = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 1 and not kwargs:
            (mask,) = args
            if func in (torch.nonzero, Tensor.nonzero) and mask.dim() == 1:
                return torch.arange(int(mask.shape[0]))[:, None]
            if func is torch.where and mask.dim() == 2:
                return self._all_tokens(mask.long())
        return func(*args, **kwargs or {})

    def _all_tokens(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        self.is_sent = mask.amax(self.slot_axis)[:, None].float()
        slots = mask.argmax(self.slot_axis)
        tokens = torch.arange(slots.shape[0], device=mask.device)
        return (slots, tokens) if self.slot_axis == 0 else (tokens, slots)


class _RoutedExpert(nn.Module):
    """Gives zeros for the tokens that the expert was not sent."""

    def __init__(self, expert: nn.Module, mixture: UnrolledMixture, loop: _EveryToken) -> None:
        super().__init__()
        self.expert, self.mixture, self.loop = expert, mixture, loop

    def forward(self, x: Tensor) -> Tensor:
        is_sent, self.loop.is_sent = self.loop.is_sent, None
        if is_sent is None or x.dim() != 2:
            raise ValueError("the expert does not take the rows that a mask has chosen")
        self.loop.has_routed = True
        y = self.expert(self.mixture.dispatch(x, is_sent, 0))
        return self.mixture.combine(torch.zeros_like(x), y, is_sent, 0)


def _agree(block: Any, unrolled: UnrolledMixture) -> bool:
    """Whether both give the same for made-up tokens."""
    with unless_out_of_memory():
        weight = next(x for x in block.experts.parameters() if x.dim() == 2)
        shape = 2, _TOKENS_PER_EXPERT * len(block.experts), weight.shape[1]
        call = Call((torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(weight.detach()),))
        return difference(call.dry_run(block), call.dry_run(unrolled)) is None
    return False
