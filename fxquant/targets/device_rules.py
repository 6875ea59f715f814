"""The decompositions that the runtimes of phones share. A table lists one of these two sets ahead of its own rules."""

from fxquant.targets import (
    assignments,
    attention,
    constants,
    elementwise,
    moves,
    products,
    recurrent,
    resampling,
    roots,
)

_READING_SIZES = (constants.create_from_sizes, constants.read_only_sizes)
_LAYERS_AND_PRODUCTS = (
    recurrent.unroll_recurrent,
    attention.decompose_attention,
    products.decompose_bmm,
    products.decompose_sum_with_product,
    products.decompose_alpha,
    products.decompose_einsum,
)

DEVICE_RULES = (*_READING_SIZES, *_LAYERS_AND_PRODUCTS)
"""Rules that decompose attention, recurrent layers and products for a runtime that may also compute in float.

List them first in a target's `rules`.

- `scaled_dot_product_attention`, and so `nn.MultiheadAttention`, becomes two matrix products and a softmax.
- `nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells are unrolled to the example's length. Each matrix becomes one layer that
  all steps share, such as `lstm.ih_l0`. A packed sequence or a subclass is not unrolled.
- `bmm`, `baddbmm`, `addmm`, `addcmul`, `outer`, `dot`, `mv`, `einsum` without a diagonal, and `add` or `sub` with
  `alpha` become `@`, `*` and sums.
"""

RULES_WITHOUT_FLOAT = (
    *_READING_SIZES,
    assignments.assign_by_concat,
    constants.keep_constant_layer_in_float,
    moves.respell_transposition,
    elementwise.decompose_by_formula,
    *_LAYERS_AND_PRODUCTS,
    attention.bound_masked_logits,
    moves.decompose_roll,
    moves.decompose_flip,
    moves.decompose_repeat_interleave,
    moves.decompose_windows,
    moves.decompose_unfold,
    moves.decompose_triangle,
    moves.decompose_dilated_max_pool,
    moves.pad_by_concat,
    moves.pad_with_edges,
    moves.index_by_one_tensor,
    moves.gather_by_index,
    resampling.decompose_uneven_pool,
    elementwise.join_gelu,
    elementwise.decompose_extreme,
    elementwise.split_extreme,
    elementwise.clamp_by_extremes,
    constants.cast_operands,
    roots.decompose_rms_norm,
    roots.decompose_variance,
    roots.decompose_length,
    roots.decompose_power,
)
"""`DEVICE_RULES`, and more decompositions for a runtime that has only integer kernels. List them first in `rules`.

- RMSNorm, `var`, `std`, norms of order 1 or 2, and `cosine_similarity` become squares, means and a root.
- `pow` with the exponent ±0.5, ±1, 1.5, ±2, 3 or 4 becomes products and roots.
- GLU, `lerp`, `logsumexp`, `softmin`, `tanhshrink`, `tril` and `triu` become their formulas. A GELU that is written
  out with `erf` or `tanh` becomes one op.
- `roll`, `unfold`, `flip`, `repeat_interleave`, constant padding and `y[..., :2] = value` become slices, indices and
  concats. An assigned slice has no step, and `y` is not an input.
- An adaptive average pool with unequal windows becomes matrix products, and a dilated max pool maxima of slices.
- An attention mask may be boolean or additive. A bias of -100 or less counts as a mask, as does a value under -50 in a
  float mask that is an input. Masked logits take the lowest integer, so no range has to hold -inf.

A tensor that depends only on weights and sizes, such as a grid of anchors, needs no kernel. If its values grow with the
input, the student raises a `GuardError` at any size but the example's.
"""
