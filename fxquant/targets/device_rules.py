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
"""Rules that decompose attention, recurrent layers, `einsum` and their kin into matrix products and plain ops.

They suit a runtime that may compute in float between its integer kernels. List them first in a target's `rules`.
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
"""`DEVICE_RULES`, and more decompositions for a runtime that has only integer kernels.

They also cover RMSNorm, variances, powers, rolls, flips and assignments to slices. List them first in `rules`.
"""
