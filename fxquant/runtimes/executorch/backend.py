"""All that needs ExecuTorch itself: partitioning, serializing and running.

ExecuTorch's private names are used only here, but for its pool of threads in `run.py`.
`tests/internals/test_executorch_names.py` states the assumptions.
"""

from typing import Any

import torch
from executorch import exir
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack._passes import XNNPACKPassManager
from executorch.backends.xnnpack._passes.channels_last_tagged_reshape_pass import ChannelsLastTaggedReshapePass
from executorch.backends.xnnpack.partition import config
from executorch.backends.xnnpack.partition.config.generic_node_configs import GenericNodePartitionerConfig
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_quant
from executorch.exir.dialects._ops import ops as dialects
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from torch import fx

from fxquant.internals.patching import patched
from fxquant.runtimes.executorch.decompositions import KEPT_WHOLE

_BY_LOOKUP_TABLE = {"sigmoid", "tanh", "hardswish", "gelu", "leaky_relu"}
_ON_ONE_GRID = {"view_copy", "permute_copy", "slice_copy", "cat", "max_pool2d", "constant_pad_nd"}
_PASSES_FOR: dict[str, set[str]] = {
    "XNNPACKRemoveCloneOpsTransform": {"clone"},
    "ConvertToLinearPass": {"addmm", "mm"},
    "FuseActivationPass": {"relu", "hardtanh"},
    "DecomposeConcatenate": {"cat"},
    "RemoveGetItemPass": {"getitem"},
    "InsertPadQDQPass": {"constant_pad_nd"},
    # The decompositions leave nothing for these passes to do.
    **{name: set() for name in ("DimOrderOpsRevertPass", "ConstPropPass", "PropagateCustomMetaPass")},
    **{name: set() for name in ("FuseBatchNormPass", "DecomposeBatchNorm", "PReLUReshapePass")},
    **{name: set() for name in ("ConvertToUpsampleBilinear2d", "ConvertToSDPAPass")},
}
"""One of these ops must be in the graph for the pass to have work. A pass that is not listed always runs."""
# XNNPACK refuses to load a file in which the inputs' scales, divided by the output's, lie outside these ranges.
_MIN_ADD_RATIO = 2**-10
_MIN_MUL_RATIO = 2**-16
_MAX_RATIO = 2**8


def _has_integer_kernel(name: str, node: Any) -> bool:
    """Whether XNNPACK can run an op between quantizers with the scales that those have."""
    (result,) = node.users
    sources = node.all_input_nodes
    if name in _ON_ONE_GRID:
        return all(source.args[1:] == result.args[1:] for source in sources)
    ratios = [source.args[1] / result.args[1] for source in sources]
    if name in ("add", "sub"):
        return all(_MIN_ADD_RATIO <= ratio < _MAX_RATIO for ratio in ratios)
    if name == "mul":
        return _MIN_MUL_RATIO <= ratios[0] * sources[-1].args[1] < _MAX_RATIO
    return True


def _is_between_quantizers(node: fx.Node) -> bool:
    return all(map(is_dequant, node.all_input_nodes)) and len(node.users) == 1 and all(map(is_quant, node.users))


def _with_integers(base: Any) -> Any:
    """XNNPACK has more integer kernels than its partitioner asks for, and fewer than it takes for granted."""
    name = base.target_name.partition(".")[0]
    if not issubclass(base, GenericNodePartitionerConfig) or "quantize" in name:
        return base

    class Config(base):
        def supported_precision_types(self) -> list[ConfigPrecisionType]:
            types = list(super().supported_precision_types())
            if name in _BY_LOOKUP_TABLE | _ON_ONE_GRID:
                types.append(ConfigPrecisionType.STATIC_QUANT)
            return types

        def check_constraints(self, node: fx.Node, program: torch.export.ExportedProgram) -> bool:
            if name == "cat":  # ExecuTorch's own check takes a concat of a tensor with itself for a concat of one.
                return bool(self.check_common_constraints(node, program))
            return bool(super().check_constraints(node, program))

        def get_node_and_deps(self, node: fx.Node, program: torch.export.ExportedProgram) -> list[fx.Node]:
            if _is_between_quantizers(node) and _has_integer_kernel(name, node):
                return super().get_node_and_deps(node, program)
            return [node]

    return Config


def _folded(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program with all constants computed. Only the weights of layers that read the input stay integers."""
    dequantize = torch.ops.quantized_decomposed.dequantize_per_channel
    live: set[fx.Node] = set()  # These nodes depend on the input.
    for node in program.graph.nodes:
        if node.name in program.graph_signature.user_inputs or not live.isdisjoint(node.all_input_nodes):
            live.add(node)
    for node in program.graph.find_nodes(op="call_function", target=dequantize.default):
        if live.isdisjoint(node.users):
            node.target = dequantize  # This computes the same, but is not the target that folding skips.
    return constant_prop_pass(program, custom_skip_targets={dequantize.default})


def _needed_passes(program: torch.export.ExportedProgram, passes: None) -> XNNPACKPassManager:
    """Each pass traces the whole graph again, so leaving out the idle passes halves the time of an export."""
    targets = (getattr(node.target, "__name__", "") for node in program.graph.nodes)
    names = {target.removeprefix("aten.").partition(".")[0] for target in targets}
    manager = XNNPACKPassManager(program, passes)
    manager.passes = [each for each in manager.passes if names & _PASSES_FOR.get(each.__name__, names)]
    return manager


def serialize(program: torch.export.ExportedProgram, constant_methods: dict[str, str] | None = None) -> bytes:
    partitioner = XnnpackPartitioner([_with_integers(each) for each in config.ALL_PARTITIONER_CONFIGS])
    options = exir.EdgeCompileConfig(preserve_ops=list(KEPT_WHOLE), _check_ir_validity=False, _skip_dim_order=True)
    edge = exir.to_edge(_folded(program), constant_methods or None, compile_config=options)
    # XNNPACK's softmax runs along the last axis in memory, which behind a conv would be that of the channels.
    in_torchs_layout = ChannelsLastTaggedReshapePass.memory_sensitive_ops_nchw | {dialects.edge.aten._softmax.default}
    with (
        patched(xnnpack_preprocess, "XNNPACKPassManager", _needed_passes),
        patched(ChannelsLastTaggedReshapePass, "memory_sensitive_ops_nchw", in_torchs_layout),
    ):
        return bytes(edge.to_backend(partitioner).to_executorch().buffer)
