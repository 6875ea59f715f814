"""The built-in groups, written in the public pattern language."""

from torch import nn

from fxquant.graph.layers import Geometry, fold
from fxquant.graph.ops import Op
from fxquant.patterns.core import optional
from fxquant.patterns.language import activation, add, batch_norm, layer
from fxquant.patterns.rules import Skip, rule


def why_not_absorbable(layer: Op, norm: Op | None) -> Skip | None:
    """A `Skip` if a conv or Linear, with any BatchNorm after it, has no fixed weight and bias. Otherwise None."""
    if layer.module is None:
        return Skip("its weight or its options are computed at run time", layer)
    if len(layer.node.all_input_nodes) != 1 or len(layer.node.args) + len(layer.node.kwargs) != 1:
        return Skip("it is called with more than its input", layer)
    if not layer.module.weight.is_floating_point() or not layer.module.weight.numel():
        return Skip("its weight is empty or not real", layer)
    if norm is None:
        return None
    if getattr(norm.module, "running_mean", None) is None:
        return Skip("it normalizes by the statistics of each batch", norm)
    channel_axis = Geometry.of(layer.module).channel_axis
    if layer.shape is None and layer.kind == "linear":
        return Skip(f"without an example, it is not known which axis of `{layer.name}` it normalizes", norm)
    if layer.shape is not None and len(layer.shape) + channel_axis != 1:
        return Skip(f"it normalizes axis 1, which is not the channel axis of `{layer.name}`", norm)
    return None


@rule(layer("layer") >> optional(batch_norm("norm")) >> optional(activation("act")))
def layer_group(layer: Op, norm: Op | None, act: Op | None) -> Skip | None:
    """The rule that groups a conv or Linear with the BatchNorm and the activation after it, if there are any."""
    return why_not_absorbable(layer, norm)


@rule(add("add") >> optional(activation("act")))
def residual_group(add: Op, act: Op | None) -> None:
    """The rule that groups a sum of two tensors with the activation after it, if there is one."""
    return None


@rule(layer("layer") >> batch_norm("norm"))
def fold_norm(layer: Op, norm: Op) -> nn.Module | Skip:
    """The rule that folds a BatchNorm into the conv or Linear before it."""
    if skip := why_not_absorbable(layer, norm):
        reason = skip.reason if skip.culprit is norm else f"`{layer.name}` cannot absorb it: {skip.reason}"
        return Skip(reason, norm)
    return fold(layer.module, norm.module)


GROUPS = (layer_group, residual_group)
"""The rules for the groups of ops that `quantize` treats as one kernel. `fxquant.find_groups` uses them by default."""
