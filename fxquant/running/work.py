"""How much arithmetic a layer takes."""

import math

from fxquant.graph.ops import Op


def multiply_adds(layer: Op) -> int:
    """For one call of a quantized layer, at the example's sizes."""
    inputs_per_output = layer.module.weight.numel() // layer.module.geometry.out_channels
    return math.prod(layer.shape or ()) * inputs_per_output
