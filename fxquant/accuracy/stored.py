"""Embeddings and recurrent layers. They are stored in 8 bits, and have no precision that could be widened."""

from torch import nn

from fxquant.nn import QuantEmbedding, Quantizer, QuantRecurrent
from fxquant.nn.quantizers import quantizers_in

STORED = (QuantEmbedding, QuantRecurrent)


def stored_quantizers(student: nn.Module) -> dict[str, list[Quantizer]]:
    """The quantizers of each embedding and recurrent layer, by the module's name."""
    return {name: quantizers_in(module) for name, module in student.named_modules() if isinstance(module, STORED)}
