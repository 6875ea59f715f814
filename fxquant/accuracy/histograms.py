"""Coarse histograms of quantized tensors, against their ranges. They keep no value and no count."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from fxquant.formats import Format
from fxquant.nn import ActivationQuantizer, DynamicQuantizer, QuantLayer
from fxquant.nn.embedding import QuantEmbedding, TiedEmbedding
from fxquant.nn.recurrent import QuantRecurrent

BINS_INSIDE = 32
BINS_OUTSIDE = 4
"""On either side of the range. The outermost bin also takes all that lies beyond it."""
BINS = BINS_INSIDE + 2 * BINS_OUTSIDE
TALLEST = 12
_SAMPLED_VALUES = 4096
"""Of each batch. Counting every value would slow the report, and change few heights."""
_SAMPLED_ROWS = 64
_FEWEST_VALUES = 256
"""A histogram of fewer activations would tell too much about single ones."""


@dataclass(frozen=True)
class Histogram:
    name: str
    scheme: str
    heights: tuple[int, ...]
    """The logarithm of each bin's count, from 0 for an empty bin to `TALLEST`."""
    clipped: float | None = None
    """For an activation, the share of all its values that lay outside the range. None for weights."""


def codes_of(x: Tensor, quantizer: ActivationQuantizer) -> Tensor:
    """`x` in the quantizer's codes, not yet rounded or clamped. A dynamic quantizer takes its scales from `x`."""
    if isinstance(quantizer, DynamicQuantizer):
        return quantizer.forward(x, quantize=lambda rows, scale, zero_point, _: rows / scale + zero_point)
    scale, zero_point = quantizer.scale_and_zero_point()
    return x / scale + zero_point


def count_bins(codes: Tensor, grid: Format) -> Tensor:
    """Count an even sample of `codes`, which are not yet rounded or clamped. In codes, all channels have one range."""
    stride = max(1, codes.numel() // _SAMPLED_VALUES)
    while math.gcd(stride, codes.numel()) > 1:  # Otherwise the sample could hold only some channels or columns.
        stride += 1
    in_memory_order = codes.permute(sorted(range(codes.dim()), key=codes.stride, reverse=True))
    sample = in_memory_order.flatten()[::stride].float().cpu()
    low, high = grid.lowest - 0.5, grid.highest + 0.5
    margin = (high - low) * BINS_OUTSIDE / BINS_INSIDE
    return sample.clamp(low - margin, high + margin).histc(BINS, low - margin, high + margin)


def of_activation(name: str, scheme: str, counts: Tensor, clipped: float) -> Histogram:
    is_enough = counts.sum() >= _FEWEST_VALUES
    return Histogram(name, scheme, _heights(counts) if is_enough else (), clipped)


def of_weights(name: str, module: nn.Module | None) -> list[Histogram]:
    """One for each matrix that `module` rounds. A tied embedding has none, since it reads the codes of its head."""
    if isinstance(module, QuantRecurrent):
        return [each for part, layer in module.layers.items() for each in of_weights(f"{name}.{part}", layer)]
    if not isinstance(module, (QuantLayer, QuantEmbedding)) or isinstance(module, TiedEmbedding):
        return []
    quantizer = module.weight_quantizer
    if not quantizer.enabled:
        return []
    codes = _codes_of_layer(module) if isinstance(module, QuantLayer) else _codes_of_embedding(module)
    return [Histogram(name, str(quantizer.scheme), _heights(count_bins(codes, quantizer.grid)))]


def _some_of(rows: Tensor) -> slice:
    return slice(None, None, max(1, len(rows) // _SAMPLED_ROWS))


def _codes_of_layer(layer: QuantLayer) -> Tensor:
    """The float weights, each against the range of its own channel or group."""
    quantizer = layer.weight_quantizer
    rows, _, _ = layer.rows_to_round()
    picked = _some_of(rows)
    return rows[picked] / quantizer.by_column(quantizer.scales(), picked) + quantizer.zero_points_of(picked)


def _codes_of_embedding(embedding: QuantEmbedding) -> Tensor:
    codes, _ = embedding.weight_quantizer.integers(embedding.weight[_some_of(embedding.weight)])
    return codes


def _heights(counts: Tensor) -> tuple[int, ...]:
    logarithms = counts.log1p()
    return tuple((logarithms / logarithms.max() * TALLEST).nan_to_num(0).ceil().int().tolist())
