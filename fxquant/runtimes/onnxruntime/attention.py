"""Attention as ONNX Runtime runs it fastest. torch's own attention makes more passes over the scores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxquant.export.decompositions.attention import finite_mask
from fxquant.export.onnx.decompositions import OnnxForms


class CpuForms(OnnxForms):
    def __init__(self) -> None:
        super().__init__()
        usual = self.table[F.scaled_dot_product_attention]

        def attention(*args: Any, **options: Any) -> Any:
            return usual(*args, **options) if (fast := _attention(*args, **options)) is None else fast

        self.table[F.scaled_dot_product_attention] = attention


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    parts = (query, key, value)
    if dropout_p or not isinstance(scale, float | None) or not all(_is_plain(x, query) for x in parts):
        return None
    (batch, heads, length, width), others = query.shape, key.shape[2]
    key, value = (x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    if is_causal:
        attn_mask = torch.arange(length)[:, None] >= torch.arange(others)
    scale = width**-0.5 if scale is None else scale
    if attn_mask is not None:  # with a mask, the fused kernel is no faster than these
        options: Any = {"dtype": query.dtype, "shape": (batch, heads, length, others), "version": 1}
        scores = torch.onnx.ops.symbolic(
            "com.microsoft::FusedMatMul", [query, key], {"alpha": scale, "transB": 1}, **options
        )
        bias, sees_any = finite_mask(attn_mask, query.dtype)
        result = ((scores + bias).softmax(-1) @ value).transpose(1, 2)
        result = result if is_causal else result * sees_any[(None,) * (4 - sees_any.dim())].transpose(1, 2)
    else:
        result = torch.onnx.ops.symbolic(
            "com.microsoft::MultiHeadAttention",
            [x.transpose(1, 2).flatten(2) for x in (query, key, value)],
            {"num_heads": heads, "scale": scale},
            dtype=query.dtype,
            shape=(batch, length, heads * value.shape[3]),
            version=1,
        ).unflatten(2, (heads, value.shape[3]))
    return result.transpose(1, 2)


def _is_plain(x: Tensor, query: Tensor) -> bool:
    has_fixed_heads = x.dim() == 4 and all(type(size) is int for size in x.shape[1::2])
    return has_fixed_heads and x.dtype == torch.float32 and statically_known_true(x.shape[0] == query.shape[0])
