"""Embeddings and embedding bags, with 8 bits and a scale for each row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.formats import IntFormat, Scheme, round_through
from fxquant.graph.bags import pooled_bags
from fxquant.graph.layers import widened
from fxquant.graph.nodes import Leaf
from fxquant.nn.layer import QuantLayer
from fxquant.nn.quantizers import Quantizer

BYTE_SCALES = torch.exp2((torch.arange(256, dtype=torch.float64) - 180) / 5).float()
_WIDE = 128


class RowQuantizer(Quantizer):
    """A row's scale follows from that row alone, so only the rows that are looked up need rounding."""

    has_byte_scales = False
    """Whether each scale is one of `BYTE_SCALES`. Four bytes would add much to a short row."""

    def __init__(self) -> None:
        super().__init__(Scheme(IntFormat(8, signed=True, narrow=True), "channel", symmetric=True))

    def integers(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        peaks = widened(rows.detach()).abs().amax(-1, keepdim=True)
        scales = self.scheme.fit(-peaks, peaks)[0]
        if self.has_byte_scales:
            scales = BYTE_SCALES.to(scales)[byte_of(scales)]
        return round_through(widened(rows) / scales).clamp(self.grid.lowest, self.grid.highest), scales

    def forward(self, rows: Tensor) -> Tensor:
        return torch.mul(*self.integers(rows)).to(rows.dtype) if self.enabled else rows


def byte_of(scales: Tensor) -> Tensor:
    return torch.bucketize(scales, BYTE_SCALES.to(scales)[:-1])


class Table(Leaf):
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


class QuantEmbedding(Table):
    """The float table stays the master copy, and trains."""

    fx_kind = "quant_embedding"

    def __init__(self, table: nn.Embedding | nn.EmbeddingBag) -> None:
        super().__init__(table)
        self.weight, self.weight_quantizer = table.weight, RowQuantizer()
        self.sparse, self.scale_grad_by_freq = table.sparse, table.scale_grad_by_freq
        self.num_embeddings, self.embedding_dim = table.weight.shape
        is_in_range = self.embedding_dim < _WIDE and table.weight.detach().abs().max() < BYTE_SCALES[-1].item()
        self.weight_quantizer.has_byte_scales = bool(is_in_range)

    def float_rows(self, indices: Tensor) -> Tensor:
        options: Any = {"scale_grad_by_freq": self.scale_grad_by_freq, "sparse": self.sparse}
        return F.embedding(indices, self.weight, self.padding_idx, **options)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight_quantizer(self.float_rows(indices))


class TiedEmbedding(QuantEmbedding):
    """Reads the codes of a Linear with the same weights, so that a file holds them once."""

    def __init__(self, table: nn.Embedding, head: QuantLayer) -> None:
        super().__init__(table)
        self.weight, self.tied, head.is_tied = head.weight, (head,), True  # a tuple, or it would be a child

    @property
    def head(self) -> QuantLayer:
        return self.tied[0]

    def rows(self, indices: Tensor) -> Tensor:
        rows, head, picked = self.float_rows(indices), self.head, indices.flatten()
        if not (self.weight_quantizer.enabled and head.weight_quantizer.enabled):
            return rows
        inputs, outputs = head.input_factors, head.output_factors[picked, None]
        rounded = head.weight_quantizer.rounded_rows(widened(rows).reshape(-1, len(inputs)) * inputs / outputs, picked)
        return (rounded * outputs / inputs).view_as(rows).to(rows.dtype)
