"""Scales the channels of a quantized tensor with a depthwise conv, which runtimes run on integers."""

from collections.abc import Callable

from torch import Tensor, nn

from fxquant.formats import IntFormat, Precision
from fxquant.nn.layer import QuantLayer


class ChannelGain(QuantLayer):
    """An identity 1x1 depthwise conv on the output of `like`, which equalization gives its factors."""

    is_from_model = False
    takes_any_input_grid = True
    is_elementwise = True

    def __init__(self, like: QuantLayer) -> None:
        channels = like.geometry.out_channels
        conv_type = getattr(nn, f"Conv{len(like.geometry.kernel)}d")
        conv = conv_type(channels, channels, 1, groups=channels, bias=False, device="meta")
        conv.weight = nn.Parameter(like.layer.weight.new_ones(conv.weight.shape), requires_grad=False)
        inputs = like.precision.input_scheme
        if inputs is not None:
            inputs = inputs.at_least(8, signed=False)
        super().__init__(conv, None, Precision(IntFormat(8, signed=True), inputs, is_named=True))
        self.weight_quantizer.requires_grad_(False)

    def compute(self, x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
        return self._bound_to(filters, bias)(x)

    def _bound_to(self, filters: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
        """A conv kernel is slow for one weight a channel, and `addcmul` is not vectorized where it broadcasts."""
        gains, shifts = self.geometry.per_channel(filters), self.geometry.per_channel(bias)
        return lambda x: (x * gains).add_(shifts).to(x.dtype)
