"""Embeddings and embedding bags, with 8 bits and a scale for each row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.formats import IntFormat, Scheme, round_through
from fxquant.graph.bags import pooled_bags
from fxquant.graph.layers import widened
from fxquant.graph.nodes import Leaf
from fxquant.nn.layer import QuantLayer, is_pruned
from fxquant.nn.quantizers import Quantizer

BYTE_SCALES = torch.exp2((torch.arange(256, dtype=torch.float64) - 180) / 5).float()
"""The 256 scales that one byte can name. They lie a fifth of an octave apart, from 2**-36 to 2**15."""
_WIDE = 128  # From this many columns on, a float scale adds at most 3% to a row, and a byte scale saves little.


class RowQuantizer(Quantizer):
    """Rounds the rows of an embedding to int8. Each row sets its own scale, so only rows that are read are rounded."""

    has_byte_scales = False
    """Whether each scale is one of `BYTE_SCALES`. Four bytes would add much to a short row."""

    def __init__(self) -> None:
        super().__init__(Scheme(IntFormat(8, signed=True, narrow=True), "channel", symmetric=True))

    def integers(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The codes of the rows, and a scale for each row."""
        peaks = widened(rows.detach()).abs().amax(-1, keepdim=True)
        scales = self.scheme.fit(-peaks, peaks)[0]
        if self.has_byte_scales:
            scales = BYTE_SCALES.to(scales)[byte_of(scales)]
        return round_through(widened(rows) / scales).clamp(self.grid.lowest, self.grid.highest), scales

    def forward(self, rows: Tensor) -> Tensor:
        if not self.enabled:
            return rows
        codes, scales = self.integers(rows)
        return (codes * scales).to(rows.dtype)


def byte_of(scales: Tensor) -> Tensor:
    """For each scale, the index of the smallest of `BYTE_SCALES` that is no less."""
    return torch.bucketize(scales, BYTE_SCALES.to(scales)[:-1])


def _fits_byte_scales(weight: Tensor) -> bool:
    return bool(weight.detach().abs().max() < BYTE_SCALES[-1].item())


def _has_pruned_rows(table: nn.Embedding | nn.EmbeddingBag) -> bool:
    """The padding row is zero in any case, and says nothing."""
    weight, padding = table.weight.detach(), table.padding_idx
    parts = [weight] if padding is None else [weight[:padding], weight[padding + 1 :]]
    return is_pruned(max(parts, key=len))


class Table(Leaf):
    """An embedding that is called like the `nn.Embedding` or `nn.EmbeddingBag` that it stands for."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.padding_idx = like.padding_idx
        self.mode = getattr(like, "mode", None)
        self.include_last_offset = getattr(like, "include_last_offset", False)

    def rows(self, indices: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        rows = self.rows(input)
        if self.mode is None:
            return rows
        padding = -1 if self.padding_idx is None else self.padding_idx
        counted = (input != padding).to(rows.dtype)
        return pooled_bags(rows, counted, offsets, self.mode, per_sample_weights, self.include_last_offset)


class QuantEmbedding(Table):
    """An embedding with 8-bit rows. The float weights stay the master copy, and train."""

    fx_kind = "quant_embedding"
    keeps_zeros = False
    """Whether it is pruned. A weight that is zero then gets no gradient."""

    def __init__(self, table: nn.Embedding | nn.EmbeddingBag) -> None:
        super().__init__(table)
        self.weight = table.weight
        self.weight_quantizer = RowQuantizer()
        self.sparse = table.sparse
        self.scale_grad_by_freq = table.scale_grad_by_freq
        self.num_embeddings, self.embedding_dim = table.weight.shape
        is_narrow = self.embedding_dim < _WIDE
        self.weight_quantizer.has_byte_scales = is_narrow and _fits_byte_scales(table.weight)
        if _has_pruned_rows(table):
            self.keeps_zeros = True

    def float_rows(self, indices: Tensor) -> Tensor:
        """The unrounded rows at `indices`."""
        options: Any = {"scale_grad_by_freq": self.scale_grad_by_freq, "sparse": self.sparse}
        rows = F.embedding(indices, self.weight, self.padding_idx, **options)
        return rows * (rows != 0) if self.keeps_zeros else rows

    def rows(self, indices: Tensor) -> Tensor:
        """The rounded rows at `indices`."""
        return self.weight_quantizer(self.float_rows(indices))


class TiedEmbedding(QuantEmbedding):
    """An embedding that reads the codes of the Linear that shares its weights, so that a file holds them once."""

    def __init__(self, table: nn.Embedding, head: QuantLayer) -> None:
        super().__init__(table)
        self.weight = head.weight
        self.tied = (head,)  # The tuple keeps the head from becoming a child module.
        head.is_tied = True

    @property
    def head(self) -> QuantLayer:
        """The quantized Linear that shares the weights."""
        return self.tied[0]

    def rows(self, indices: Tensor) -> Tensor:
        rows = self.float_rows(indices)
        head = self.head
        if not (self.weight_quantizer.enabled and head.weight_quantizer.enabled):
            return rows
        picked = indices.flatten()
        # The head rounds its weights with its equalization factors applied.
        inputs, outputs = head.input_factors, head.output_factors[picked, None]
        equalized = widened(rows).reshape(-1, len(inputs)) * inputs / outputs
        rounded = head.weight_quantizer.rounded_rows(equalized, picked)
        return (rounded * outputs / inputs).view_as(rows).to(rows.dtype)
