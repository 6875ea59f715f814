"""Whether ExecuTorch's own kernels run an op that XNNPACK does not."""

import copy
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.analysis import constant_value
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import Op
from fxquant.internals.torch import make_fx, operator_name
from fxquant.runtimes.executorch.decompositions import decompositions

_KNOWN_TO_RUN = {
    *kinds_with(Trait.ACTIVATION | Trait.ARITHMETIC | Trait.IDENTITY | Trait.RESHAPE | Trait.TRANSPOSE),
    *("matmul", "concat", "mean", "softmax", "linear", "batch_norm", "layer_norm", "pad", "getitem"),
}
"""These kinds of op are not tried, which saves tracing each of them."""
_KERNELS = frozenset(
    """
    _adaptive_avg_pool2d _cdist_forward _conj_physical _fft_c2r _fft_r2c _local_scalar_dense _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_no_training _pdist_forward _softmax _to_copy
    _upsample_bilinear2d_aa abs acos acosh add addmm alias amax amin any arange argmax argmin as_strided asin asinh atan
    atan2 atanh avg_pool2d bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm cat
    ceil clamp clone constant_pad_nd convolution copy cos cosh cumsum detach diagonal div elu embedding empty eq erf exp
    expand expm1 fill flip floor floor_divide fmod full full_like gather ge gelu glu grid_sampler_2d gt hardtanh index
    index_put index_select isinf isnan le leaky_relu lift_fresh linear log log10 log1p log2 logical_and logical_not
    logical_or logical_xor logit lt masked_fill masked_scatter masked_select max max_pool2d max_pool2d_with_indices
    maximum mean min minimum mm mul narrow native_dropout native_group_norm native_layer_norm ne neg nonzero ones
    permute pixel_shuffle pixel_unshuffle pow prod rand randn reciprocal reflection_pad1d reflection_pad2d
    reflection_pad3d relu remainder repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d roll
    round rsqrt rsub scalar_tensor scatter scatter_add select select_scatter sigmoid sign sin sinh slice
    slice_scatter split split_with_sizes sqrt squeeze stack sub sum t tan tanh topk transpose tril trunc unbind
    unfold unsqueeze upsample_bilinear2d upsample_nearest2d var var_mean view view_as_real where zeros
    """.split()  # noqa: SIM905
)


def missing_kernel(op: Op) -> str | None:
    """The first ATen op within `op` that ExecuTorch lacks. None too if `op` cannot be tried on its own."""
    if (
        op.spelling is None
        or op.kind in _KNOWN_TO_RUN
        or not any(op.at(node).shape for node in op.node.all_input_nodes)
    ):
        return None
    with unless_out_of_memory(), torch.no_grad():
        alone = _Alone(op)
        inputs = tuple(torch.zeros(node.meta["shape"], dtype=node.meta["dtype"]) for node in alone.tensors)
        # Tracing is quick, but may find an op that export would decompose further.
        if _first_missing(make_fx(alone, decompositions())(*inputs).graph):
            return _first_missing(torch.export.export(alone, inputs).run_decompositions(dict(decompositions())).graph)
    return None


def _first_missing(graph: fx.Graph) -> str | None:
    for node in graph.nodes:
        full_name = operator_name(node.target)
        if full_name is None or not node.users:
            continue
        name = full_name.removeprefix("aten::")
        if name not in _KERNELS and name.removesuffix("_copy") not in _KERNELS:
            return full_name
    return None


class _Alone(nn.Module):
    """An op as a function of the tensors that it reads."""

    def __init__(self, op: Op) -> None:
        super().__init__()
        self.node = op.node
        sources = op.node.all_input_nodes
        self.tensors = [node for node in sources if op.at(node).shape is not None]
        self.others = {node: constant_value(op.graph, node) for node in sources if node not in self.tensors}
        self.function: Any = op.spelling if op.module is None else copy.deepcopy(op.module).cpu().eval()

    def forward(self, *values: torch.Tensor) -> Any:
        given = self.others | dict(zip(self.tensors, values, strict=True))
        args, kwargs = fx.node.map_arg((self.node.args, self.node.kwargs), given.__getitem__)
        function = getattr(torch.Tensor, self.function) if isinstance(self.function, str) else self.function
        return function(*args, **kwargs)
