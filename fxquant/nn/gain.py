"""The one fast way to scale the channels of a quantized tensor."""

import torch
from torch import Tensor, nn

from fxquant.formats import IntFormat, Precision
from fxquant.nn.layer import QuantLayer


class ChannelGain(QuantLayer):
    """An identity 1x1 depthwise conv on the output of `like`, which equalization gives its factors."""

    is_from_model = False
    takes_any_input_grid = True
    is_elementwise = True
    is_helper = True

    def __init__(self, like: QuantLayer) -> None:
        channels, rank, inputs = like.geometry.out_channels, len(like.geometry.kernel), like.precision.input_scheme
        conv = getattr(nn, f"Conv{rank}d")(channels, channels, 1, groups=channels, bias=False, device="meta")
        conv.weight = nn.Parameter(like.layer.weight.new_ones(conv.weight.shape), requires_grad=False)
        super().__init__(conv, None, Precision(IntFormat(8, True), inputs and inputs.at_least(8, False), is_named=True))
        self.weight_quantizer.requires_grad_(False)

    def compute(self, x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
        """A conv kernel is slow for one weight a channel."""
        return torch.addcmul(self.geometry.per_channel(bias), x, self.geometry.per_channel(filters)).to(x.dtype)
