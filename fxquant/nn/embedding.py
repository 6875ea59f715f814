"""Embeddings and embedding bags, with 8 bits and a scale for each row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.formats import IntFormat, Scheme, round_through
from fxquant.graph.bags import pooled_bags
from fxquant.graph.layers import widened
from fxquant.graph.nodes import Leaf
from fxquant.nn.quantizers import Quantizer


class RowQuantizer(Quantizer):
    """A row's scale follows from that row alone, so only the rows that are looked up need rounding."""

    def __init__(self) -> None:
        super().__init__(Scheme(IntFormat(8, signed=True, narrow=True), "channel", symmetric=True))

    def integers(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        peaks = widened(rows.detach()).abs().amax(-1, keepdim=True)
        scales = self.scheme.fit(-peaks, peaks)[0]
        return round_through(widened(rows) / scales), scales

    def forward(self, rows: Tensor) -> Tensor:
        return torch.mul(*self.integers(rows)).to(rows.dtype) if self.enabled else rows


class _Table(Leaf):
    """Called as the `nn.Embedding` or `nn.EmbeddingBag` that it stands for."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.padding_idx, self.mode = like.padding_idx, getattr(like, "mode", None)
        self.include_last_offset = getattr(like, "include_last_offset", False)

    def rows(self, indices: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        rows = self.rows(input)
        if self.mode is None:
            return rows
        counted = (input != (-1 if self.padding_idx is None else self.padding_idx)).to(rows.dtype)
        return pooled_bags(rows, counted, offsets, self.mode, per_sample_weights, self.include_last_offset)


class QuantEmbedding(_Table):
    """The float table stays the master copy, and trains."""

    fx_kind = "quant_embedding"

    def __init__(self, table: nn.Embedding | nn.EmbeddingBag) -> None:
        super().__init__(table)
        self.weight, self.weight_quantizer = table.weight, RowQuantizer()
        self.sparse, self.scale_grad_by_freq = table.sparse, table.scale_grad_by_freq

    def rows(self, indices: Tensor) -> Tensor:
        options: Any = {"scale_grad_by_freq": self.scale_grad_by_freq, "sparse": self.sparse}
        return self.weight_quantizer(F.embedding(indices, self.weight, self.padding_idx, **options))


class IntegerTable(_Table):
    """As a file holds it."""

    weight: Tensor
    weight_scale: Tensor

    def __init__(self, table: QuantEmbedding) -> None:
        super().__init__(table)
        codes, scales = table.weight_quantizer.integers(table.weight.detach())
        self.register_buffer("weight", codes.to(torch.int8))
        self.register_buffer("weight_scale", scales)

    def rows(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight).float() * F.embedding(indices, self.weight_scale)
