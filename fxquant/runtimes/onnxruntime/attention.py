"""Attention as ONNX Runtime runs it fastest. torch's own attention makes more passes over the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.attention import finite_mask, with_leading_axes
from fxquant.export.onnx.decompositions import OnnxDecompositions
from fxquant.internals.torch import statically_known_true
from fxquant.runtimes.onnxruntime.experts import mark_experts


class CpuDecompositions(OnnxDecompositions):
    @classmethod
    def prepare(cls, lowered: torch.nn.Module) -> None:
        super().prepare(lowered)
        mark_experts(lowered)

    def __init__(self) -> None:
        super().__init__()
        usual = self.table[F.scaled_dot_product_attention]

        def attention(*args: Any, **options: Any) -> Any:
            result = _fused_attention(*args, **options)
            return usual(*args, **options) if result is None else result

        self.table[F.scaled_dot_product_attention] = attention


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Attention by ONNX Runtime's own operators, or None for a call that they cannot take."""
    if dropout_p or not isinstance(scale, float | None) or not all(_is_plain(x, query) for x in (query, key, value)):
        return None
    _, heads, length, width = query.shape
    key_length = key.shape[2]
    key, value = (x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    if is_causal:
        attn_mask = torch.arange(length)[:, None] >= torch.arange(key_length)
    if scale is None:
        scale = width**-0.5
    if attn_mask is None:
        return _multi_head_attention(query, key, value, scale).transpose(1, 2)
    # With a mask, MultiHeadAttention is no faster than these steps.
    logits = _scaled_logits(query, key, scale)
    bias, sees_any = finite_mask(attn_mask, query.dtype)
    result = ((logits + bias).softmax(-1) @ value).transpose(1, 2)
    if not is_causal:  # Under a causal mask, every query sees the first key.
        result = result * with_leading_axes(sees_any, 4).transpose(1, 2)
    return result.transpose(1, 2)


def _scaled_logits(query: Tensor, key: Tensor, scale: float) -> Tensor:
    shape = (*query.shape[:3], key.shape[2])
    attributes: dict[str, Any] = {"alpha": scale, "transB": 1}
    return torch.onnx.ops.symbolic(
        "com.microsoft::FusedMatMul", [query, key], attributes, dtype=query.dtype, shape=shape, version=1
    )


def _multi_head_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The result has the axes (batch, length, heads, width)."""
    batch, heads, length, _ = query.shape
    width = value.shape[3]
    inputs = [x.transpose(1, 2).flatten(2) for x in (query, key, value)]
    # Keys of another length may come from a cache. The kernel reads them where they lie if they keep their four axes.
    if not statically_known_true(key.shape[2] == length) and width == key.shape[3]:
        inputs[1:] = key, value
    result = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        inputs,
        {"num_heads": heads, "scale": scale},
        dtype=query.dtype,
        shape=(batch, length, heads * width),
        version=1,
    )
    return result.unflatten(2, (heads, width))


def _is_plain(x: Tensor, query: Tensor) -> bool:
    has_fixed_heads = x.dim() == 4 and all(type(size) is int for size in x.shape[1::2])
    return has_fixed_heads and x.dtype == torch.float32 and statically_known_true(x.shape[0] == query.shape[0])
