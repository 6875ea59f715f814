"""A layer's weight codes as real numbers, which gradients can move."""

from torch import Tensor

from fxquant.nn import ActivationQuantizer, QuantLayer


class SoftCodes:
    """The codes are pulled back onto the grid as training goes on, and rounded at its end.

    Straight-through gradients would not do: from a good rounding they push every code over its boundary in turn.
    `input_mean` is the mean of the layer's input, as `[groups, 1, channels]`.
    """

    def __init__(self, layer: QuantLayer, input_mean: Tensor) -> None:
        self.layer, self._input_mean = layer, input_mean
        self.quantizer = layer.weight_quantizer
        self._float_rows, bias = layer.float_rows()
        self.codes = self.quantizer(self._float_rows)[0]
        self._mean_at_start = self._output_mean(self.codes)
        self._bias_with_mean = bias + self._mean_at_start

    def weights(self, *_: ActivationQuantizer) -> tuple[Tensor, Tensor]:
        """In place of `QuantLayer.weights`."""
        filters = self.layer.geometry.to_filters(self._scaled(self.codes))
        return filters, self._bias_with_mean + self.quantizer.bias_corrections - self._output_mean(self.codes)

    def mean_bias_magnitude(self) -> float:
        return float((self._bias_with_mean - self._mean_at_start).abs().mean())

    def pull(self, rate: float) -> None:
        """Move each code toward its nearest grid point by at most `rate`, and keep it within the range."""
        grid, zero_points = self.quantizer.grid, self.quantizer.zero_points
        self.codes.clamp_(grid.lowest - zero_points, grid.highest - zero_points)
        self.codes += self._nearest().sub_(self.codes).clamp_(-rate, rate)

    def commit(self) -> None:
        """Round the codes, and store them in the quantizer as corrections of the master weights."""
        quantizer = self.quantizer
        codes = self._nearest()
        quantizer.bias_corrections += self._mean_at_start - self._output_mean(codes)
        changes = self._scaled(codes) - self._float_rows
        quantizer.corrections.copy_(changes / quantizer.by_column(quantizer.base_steps))

    def _output_mean(self, codes: Tensor) -> Tensor:
        """The bias makes up for changes of this. Otherwise Adam's steps, which all share a sign, would shift it far."""
        groups, _, channels = self._input_mean.shape
        sums = self._scaled(codes).unflatten(1, (-1, channels)).sum(1).view(groups, -1, channels)
        return (sums * self._input_mean).sum(2).flatten()

    def _scaled(self, codes: Tensor) -> Tensor:
        return codes * self.quantizer.by_column(self.quantizer.scales())

    def _nearest(self) -> Tensor:
        return self.quantizer.grid.snap(self.codes, self.quantizer.zero_points)
