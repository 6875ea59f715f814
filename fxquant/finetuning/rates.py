"""How far each of a student's tensors moves in one step. Every rate is a share of the tensor's own size."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.graph.layers import widened
from fxquant.graph.state import unwrap
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.nn.quantizers import quantizers_in
from fxquant.workflow import require_student

# Adam's peak rates for a 2-bit student that trains for `_USUAL_STEPS` on ample data.
_WEIGHTS = 0.055
_OFFSETS = 0.022  # This is for biases, norms and all else that no grid rounds.
_SCALES = 0.008
_RANGES = 0.008

_USUAL_STEPS = 1000
_USUAL_BATCH = 64
_USUAL_LR = 1e-3  # With this `lr`, `param_groups` gives the rates of a usual run.
_FEWEST_STEPS = 300  # A shorter run gets no higher rates, since its codes have little time to settle.
_COARSEST_BITS, _FINEST_BITS = 2, 8


class Rates:
    """The rates of one student, for a run of `steps` that sees so many different `samples`."""

    def __init__(self, student: nn.Module, steps: int, samples: int) -> None:
        self.student = student
        quantizers = [each for each in quantizers_in(student) if each.enabled]
        self.coarseness = max((_coarseness(each.grid.bits) for each in quantizers), default=_coarseness(_FINEST_BITS))
        # Large steps shake out what the model knew, and data that is small beside the model cannot teach that again.
        weights = sum(x.numel() for x in student.parameters() if x.dim() > 1)
        ampleness = min(samples / max(weights, 1), 1)
        self.pace = (ampleness * _USUAL_STEPS / max(steps, _FEWEST_STEPS)) ** (1 / 3)
        self.freedom = (ampleness * min(steps / _FEWEST_STEPS, 1)) ** (1 / 3)
        """From 0 to 1: how well the run can make up for codes that flip by chance."""

    def of_weights(self, layer: QuantLayer) -> float:
        """A code changes only when its weight has moved half a step. A fine layer must keep up with coarse ones."""
        own = _coarseness(layer.weight_quantizer.grid.bits)
        return _WEIGHTS * self.pace * max(own, self.coarseness / 2)

    @property
    def of_offsets(self) -> float:
        return _OFFSETS * self.pace * self.coarseness

    @property
    def of_scales(self) -> float:
        return _SCALES * self.pace * self.coarseness

    @property
    def of_ranges(self) -> float:
        return _RANGES * self.pace * self.coarseness

    def by_parameter(self) -> dict[Tensor, float]:
        """The rate of each parameter that trains."""
        found: dict[Tensor, float] = {}
        for module in self.student.modules():
            for parameter, rate in self._known_to(module):
                found.setdefault(parameter, rate)
            for name, parameter in module.named_parameters(recurse=False):
                # A bias may start at zero, and then has no size of its own.
                weight = getattr(module, "weight", None) if name == "bias" else None
                like = weight if isinstance(weight, Tensor) else parameter
                found.setdefault(parameter, self.of_offsets * size_of(like))
        return {x: found[x] for x in self.student.parameters() if x.requires_grad}

    def _known_to(self, module: nn.Module) -> list[tuple[Tensor, float]]:
        """The parameters whose meaning `module` knows, which may be those of its children."""
        known: list[tuple[Tensor, float]] = []
        if isinstance(module, QuantLayer):
            weight, quantizer = module.layer.weight, module.weight_quantizer
            known += [(weight, self.of_weights(module) * size_of(weight)), (quantizer.wts_scales, self.of_scales)]
            known += [(x, self.of_scales * size_of(x)) for x in quantizer.own_parameters()]
        elif isinstance(module, ActivationQuantizer):
            known += [(x, self.of_ranges * size_of(module.clips[1] - module.clips[0])) for x in module.clips]
            known += [(x, self.of_ranges * size_of(x)) for x in module.own_parameters()]
        return known


def _coarseness(bits: int) -> float:
    """It is 1 at 2 bits, and halves with each two more."""
    return 2 ** ((_COARSEST_BITS - min(max(bits, _COARSEST_BITS), _FINEST_BITS)) / 2)


def size_of(x: Tensor) -> float:
    """The root mean square. A tensor of zeros gets a size that lets it move."""
    return float(widened(x.detach()).square().mean().sqrt().nan_to_num(0)) or 0.1


def param_groups(student: nn.Module, lr: float = _USUAL_LR) -> list[dict[str, Any]]:
    """Parameter groups for training a student with Adam or AdamW in a loop of your own.

    Each parameter gets a learning rate that suits its magnitude and its number of bits. Frozen parameters are left
    out, and the quantizers' parameters get no weight decay.

    Args:
        student: the quantized model that `quantize` returned.
        lr: all rates are in proportion to it. At 0.001 they are the peak rates of `finetune` for 1,000 steps of 64
            samples.
    """
    student = require_student(unwrap(student))
    if not isinstance(lr, int | float) or not 0 < lr < math.inf:
        raise ConfigError(f"lr must be a number above 0, not {lr!r}")
    names: dict[Tensor, str] = {x: name for name, x in student.named_parameters()}
    of_quantizers = {x for quantizer in quantizers_in(student) for x in quantizer.parameters()}
    groups = []
    with torch.no_grad():
        rates = Rates(student, _USUAL_STEPS, _USUAL_STEPS * _USUAL_BATCH).by_parameter()
    for parameter, rate in rates.items():
        group = {"params": [parameter], "lr": rate * lr / _USUAL_LR, "name": names[parameter]}
        if parameter in of_quantizers:
            group["weight_decay"] = 0.0
        groups.append(group)
    return groups
