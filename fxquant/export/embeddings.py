"""Embeddings as a file holds them. Only the rows that are looked up are dequantized."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.lowering import IntegerLayer
from fxquant.nn import QuantEmbedding, TiedEmbedding
from fxquant.nn.embedding import BYTE_SCALES, Table, byte_of


class IntegerEmbedding(Table):
    """An embedding of int8 codes, with a scale for each row."""

    never_writes_buffers = True
    weight: Tensor
    weight_scale: Tensor
    """`[rows, 1]`. It holds the scales themselves, or their uint8 indices in `byte_scales`."""
    byte_scales: Tensor | None

    def __init__(self, embedding: QuantEmbedding) -> None:
        super().__init__(embedding)
        codes, scales = embedding.weight_quantizer.integers(embedding.weight.detach())
        has_byte_scales = embedding.weight_quantizer.has_byte_scales
        self.register_buffer("weight", codes.to(torch.int8))
        self.register_buffer("weight_scale", byte_of(scales).to(torch.uint8) if has_byte_scales else scales)
        self.register_buffer("byte_scales", BYTE_SCALES.clone() if has_byte_scales else None)

    def rows(self, indices: Tensor) -> Tensor:
        codes = F.embedding(indices, self.weight).float()
        scales = F.embedding(indices, self.weight_scale)
        if self.byte_scales is not None:
            scales = F.embedding(scales[..., 0].int(), self.byte_scales[:, None])
        return codes * scales


class TiedIntegerEmbedding(Table):
    """An embedding that reads the very tensors of `head`, the Linear that it is tied to, so the file has them once."""

    never_writes_buffers = True
    weight: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None
    row_factors: Tensor | None
    """These undo the equalization of the head's outputs. None if there was none."""
    column_factors: Tensor | None
    """These undo the equalization of the head's inputs. None if there was none."""

    def __init__(self, embedding: TiedEmbedding, head: IntegerLayer) -> None:
        super().__init__(embedding)
        self.group_size = head.precision.weight_scheme.group_size
        for name in ("weight", "weight_scale", "weight_zero_point"):
            self.register_buffer(name, getattr(head, name))
        self.register_buffer("row_factors", _unless_all_ones(embedding.head.output_factors))
        self.register_buffer("column_factors", _unless_all_ones(1 / embedding.head.input_factors))

    def rows(self, indices: Tensor) -> Tensor:
        rows = F.embedding(indices, self.weight).float()
        if self.weight_zero_point is not None:
            rows = rows - self._looked_up(indices, self.weight_zero_point).float()
        rows = rows * self._looked_up(indices, self.weight_scale)
        if self.row_factors is not None:
            rows = rows * self._looked_up(indices, self.row_factors)
        if self.column_factors is not None:
            rows = rows * self.column_factors
        return rows

    def _looked_up(self, indices: Tensor, values: Tensor) -> Tensor:
        """`values` has one entry, one for each row, or one for each group. The result broadcasts over the rows."""
        if values.dim() == 0:
            return values
        if values.dim() == 1:
            return F.embedding(indices, values[:, None])
        assert self.group_size is not None
        group_of_column = torch.arange(self.weight.shape[1]) // self.group_size
        return F.embedding(indices, values).index_select(-1, group_of_column)


def _unless_all_ones(factors: Tensor) -> Tensor | None:
    return factors if (factors != 1).any() else None
