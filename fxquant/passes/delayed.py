"""Makes an 8-bit float student follow its activations while it trains."""

from typing import Any

from fxquant.errors import PassError
from fxquant.formats import Float8Format
from fxquant.graph.module import Captured, fetch
from fxquant.internals.torch import child_dict
from fxquant.nn import ActivationQuantizer, DelayedScaling
from fxquant.passes.base import Pass


class UseDelayedScaling(Pass, tends_shapes=True):
    """Give an 8-bit float student delayed scaling, in which activation scales follow the recent training batches.

    Each activation quantizer becomes a `fxquant.nn.DelayedScaling` with these options, starting at its present range.
    """

    def __init__(self, **options: Any) -> None:
        self.options = options

    def apply(self, model: Captured) -> Captured:
        found = {
            path: module
            for path, module in model.named_modules()
            if type(module) is ActivationQuantizer and isinstance(module.grid, Float8Format)
        }
        if not found:
            raise PassError("UseDelayedScaling needs a student whose precision is 'fp8_e4m3', 'fp8_e5m2' or 'hif8'")
        for path, old in found.items():
            new = DelayedScaling(old.grid, **self.options).to(old.acts_clip_max.device).train(old.training)
            scale, _ = old.scale_and_zero_point()
            new.record(scale.detach()[None] * old.grid.peak)
            new.enabled = old.enabled
            parent, _, name = path.rpartition(".")
            child_dict(fetch(model, parent))[name] = new
        return model
