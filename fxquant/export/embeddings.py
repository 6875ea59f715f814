"""Embeddings as a file holds them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.nn import QuantEmbedding, TiedEmbedding
from fxquant.nn.embedding import BYTE_SCALES, Table, byte_of


class IntegerTable(Table):
    never_writes_buffers = True
    weight: Tensor
    weight_scale: Tensor
    byte_scales: Tensor | None

    def __init__(self, table: QuantEmbedding) -> None:
        super().__init__(table)
        codes, scales = table.weight_quantizer.integers(table.weight.detach())
        has_bytes = table.weight_quantizer.has_byte_scales
        self.register_buffer("weight", codes.to(torch.int8))
        self.register_buffer("weight_scale", byte_of(scales).to(torch.uint8) if has_bytes else scales)
        self.register_buffer("byte_scales", BYTE_SCALES.clone() if has_bytes else None)

    def rows(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight).float() * self._scales(indices)

    def _scales(self, indices: Tensor) -> Tensor:
        if self.byte_scales is None:
            return F.embedding(indices, self.weight_scale)
        return F.embedding(F.embedding(indices, self.weight_scale)[..., 0].int(), self.byte_scales[:, None])


class TiedTable(Table):
    """It has the very tensors of `head`, the `IntegerLayer` that it is tied to."""

    never_writes_buffers = True
    weight: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None
    row_factors: Tensor | None
    column_factors: Tensor | None

    def __init__(self, table: TiedEmbedding, head: Any) -> None:
        super().__init__(table)
        self.group_size = head.precision.weight_scheme.group_size
        factors = {"row_factors": table.head.output_factors, "column_factors": 1 / table.head.input_factors}
        for name in ("weight", "weight_scale", "weight_zero_point"):
            self.register_buffer(name, getattr(head, name))
        for name, values in factors.items():
            self.register_buffer(name, values if (values != 1).any() else None)

    def rows(self, indices: Tensor) -> Tensor:
        rows = F.embedding(indices, self.weight).float()
        if self.weight_zero_point is not None:
            rows = rows - self._by_column(indices, self.weight_zero_point).float()
        rows = rows * self._by_column(indices, self.weight_scale)
        rows = rows if self.row_factors is None else rows * self._by_column(indices, self.row_factors)
        return rows if self.column_factors is None else rows * self.column_factors

    def _by_column(self, indices: Tensor, values: Tensor) -> Tensor:
        if values.dim() < 2:
            return F.embedding(indices, values[:, None]) if values.dim() else values
        groups = torch.arange(self.weight.shape[1]) // self.group_size
        return F.embedding(indices, values).index_select(-1, groups)
