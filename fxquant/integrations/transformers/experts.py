"""Gives each expert of a mixture Linear layers of its own, in place of its slices of a few 3-D weights.

The experts of nearly all models of transformers 5 follow one interface, `use_experts_implementation`. Its flags
describe the weights, and its methods give what lies between the layers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.comparing import difference
from fxquant.graph.editing import swap_modules
from fxquant.graph.module import shallow_copy
from fxquant.graph.nodes import Wrapper
from fxquant.graph.routing import Combine, Dispatch, runs_every_token
from fxquant.graph.state import isolated
from fxquant.internals.torch import has_hooks, parameter_dict

_FLAGS = ("has_gate", "has_bias", "is_transposed")


def separate_experts(model: nn.Module) -> None:
    """Experts that would then compute something else are left as they are, and stay float."""
    for path in [path for path, module in model.named_modules() if path and _is_fused(module)]:
        fused = model.get_submodule(path)
        separate = SeparateExperts(fused).eval()
        if _agree(fused, separate):
            swap_modules(model, {fused: separate})


def _is_fused(module: nn.Module) -> bool:
    if not all(flag in vars(module) for flag in _FLAGS) or has_hooks(module):
        return False
    weights = [parameter_dict(module).get(name) for name in _layer_names(module)]
    return all(x is not None and x.dim() == 3 and x.is_floating_point() for x in weights)


def _layer_names(fused: Any) -> tuple[str, str]:
    return "gate_up_proj" if fused.has_gate else "up_proj", "down_proj"


class SeparateExperts(Wrapper):
    """Its children "0", "1" and so on are the experts. `shared` is the model's module without their weights."""

    wraps = "shared"

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.layer_names = _layer_names(fused)
        self.count = len(fused.down_proj)
        self.shared = shallow_copy(fused, type(fused))
        for name in self.layer_names:
            del parameter_dict(self.shared)[name]
            parameter_dict(self.shared).pop(f"{name}_bias", None)
        self.dispatch, self.combine = Dispatch(), Combine()
        for expert in range(self.count):
            layers = {name: _linear(fused, name, expert) for name in self.layer_names}
            self.add_module(str(expert), nn.ModuleDict(layers))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        is_chosen = top_k_index[..., None] == torch.arange(self.count, device=top_k_index.device)
        routing = torch.where(is_chosen, top_k_weights[..., None], 0).sum(1)
        total = torch.zeros_like(hidden_states)
        experts = range(self.count) if runs_every_token() else routing.any(0).nonzero()[:, 0].tolist()
        for expert in experts:
            y = self._run(expert, self.dispatch(hidden_states, routing, expert))
            total = self.combine(total, y, routing, expert)
        return total

    def _run(self, expert: int, x: Tensor) -> Tensor:
        shared: Any = self.shared
        up, down = (self.get_submodule(f"{expert}.{name}") for name in self.layer_names)
        y = down(shared._apply_gate(up(x)) if shared.has_gate else shared.act_fn(up(x)))
        if getattr(shared, "has_post_expert_norm", False):
            return shared._apply_post_expert_norm(y, torch.full((1,), expert, device=y.device))
        return y


def _linear(fused: Any, name: str, expert: int) -> nn.Linear:
    def own(stack: Tensor, x: Tensor) -> nn.Parameter:
        return nn.Parameter(x.detach().clone(memory_format=torch.contiguous_format), stack.requires_grad)

    weights = getattr(fused, name)
    weight = weights[expert].T if fused.is_transposed else weights[expert]
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=fused.has_bias, device="meta")
    layer.weight = own(weights, weight)
    if fused.has_bias:
        biases = getattr(fused, f"{name}_bias")
        layer.bias = own(biases, biases[expert])
    return layer


def _agree(fused: nn.Module, separate: SeparateExperts) -> bool:
    """Whether both give the same for made-up tokens, which reach every expert."""
    weight = next(separate.get_submodule("0").parameters())
    with unless_out_of_memory(), isolated(seed=0), torch.no_grad():
        tokens = torch.randn(separate.count, weight.shape[1]).to(weight.detach())
        experts = torch.arange(separate.count, device=weight.device)
        chosen = torch.stack([experts, experts.roll(1)], 1)
        arguments = tokens, chosen, torch.rand(chosen.shape).to(weight.detach())
        return difference(fused(*arguments), separate(*arguments)) is None
    return False
