"""For a runtime that can gather integers."""

from torch import nn

from fxquant.nn import QuantEmbedding
from fxquant.patterns import Op, Replace, Skip, op, rule

TABLES = (nn.Embedding, nn.EmbeddingBag)
STAYS_FLOAT = "stays_float"
"""In the meta of a table's node: an override keeps it so."""
_FEWEST_VALUES = 4096
_NARROWEST = 8
_MOST_UNEVEN = 40.0  # a row's peak over its typical value, which then still has three steps


@rule(op(*TABLES)("table"))
def quantize_embedding(table: Op) -> Replace | Skip:
    weight = table.module.weight.detach().float().abs()
    if table.node.meta.get(STAYS_FLOAT):
        return Skip("an override keeps it float")
    if table.module.max_norm is not None:
        return Skip("with max_norm, it changes its rows as it is called")
    if table.is_constant or weight.numel() < _FEWEST_VALUES or weight.shape[1] < _NARROWEST:
        return Skip("it is too small, or too little of it is read, for integers to save anything")
    if (weight.amax(1) > _MOST_UNEVEN * weight.median(1).values).float().mean() > 0.5:
        return Skip("in most of its rows a few values would leave the others no steps")
    return Replace(QuantEmbedding(table.module))
