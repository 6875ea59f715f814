"""The decompositions that the runtimes of phones share. A table lists one of these two sets ahead of its own rules."""

from fxquant.targets import attention, constants, products, recurrent, roots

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
"""For a runtime that may compute in float between its integer kernels."""

RULES_WITHOUT_FLOAT = (
    *_READING_SIZES,
    constants.keep_constant_layer_in_float,
    *_LAYERS_AND_PRODUCTS,
    attention.bound_masked_logits,
    constants.cast_operands,
    roots.decompose_rms_norm,
    roots.decompose_variance,
    roots.decompose_length,
    roots.decompose_power,
)
"""For a runtime that has only integer kernels."""
