"""All that needs ExecuTorch itself: partitioning, serializing and running."""

from typing import Any
from unittest import mock

import torch
from executorch import exir
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack._passes import XNNPACKPassManager
from executorch.backends.xnnpack.partition import config
from executorch.backends.xnnpack.partition.config.generic_node_configs import GenericNodePartitionerConfig
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_quant
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from torch import fx

from fxquant.export.isolation import worker
from fxquant.export.job import Run
from fxquant.runtimes.executorch.decompositions import KEPT_WHOLE

_TABLES = {"sigmoid", "tanh", "hardswish", "gelu", "leaky_relu"}
_ON_ONE_GRID = {"view_copy", "permute_copy", "slice_copy", "cat", "max_pool2d", "constant_pad_nd"}
_PASSES_FOR: dict[str, set[str]] = {
    "XNNPACKRemoveCloneOpsTransform": {"clone"},
    "ConvertToLinearPass": {"addmm", "mm"},
    "FuseActivationPass": {"relu", "hardtanh"},
    "DecomposeConcatenate": {"cat"},
    "RemoveGetItemPass": {"getitem"},
    "InsertPadQDQPass": {"constant_pad_nd"},
    # The spellings leave these nothing.
    **{name: set() for name in ("DimOrderOpsRevertPass", "ConstPropPass", "PropagateCustomMetaPass")},
    **{name: set() for name in ("FuseBatchNormPass", "DecomposeBatchNorm", "PReLUReshapePass")},
    **{name: set() for name in ("ConvertToUpsampleBilinear2d", "ConvertToSDPAPass")},
}


def _has_integer_kernel(name: str, node: Any) -> bool:
    """For an op between quantizers. With other scales than these, XNNPACK would refuse to load the file."""
    (result,), sources = node.users, node.all_input_nodes
    if name in _ON_ONE_GRID:
        return all(source.args[1:] == result.args[1:] for source in sources)
    ratios = [source.args[1] / result.args[1] for source in sources]
    if name in ("add", "sub"):
        return all(2**-10 <= ratio < 2**8 for ratio in ratios)
    return name != "mul" or 2**-16 <= ratios[0] * sources[-1].args[1] < 2**8


def _with_integers(base: Any) -> Any:
    """XNNPACK has more integer kernels than its partitioner asks for, and fewer than it takes for granted."""
    name = base.target_name.partition(".")[0]
    if not issubclass(base, GenericNodePartitionerConfig) or "quantize" in name:
        return base

    class Config(base):
        def supported_precision_types(self) -> list[ConfigPrecisionType]:
            is_added = name in _TABLES | _ON_ONE_GRID
            return [*super().supported_precision_types(), *[ConfigPrecisionType.STATIC_QUANT] * is_added]

        def check_constraints(self, node: fx.Node, program: torch.export.ExportedProgram) -> bool:
            """Its own check takes a concat of one tensor with itself for a concat of one."""
            return bool((self.check_common_constraints if name == "cat" else super().check_constraints)(node, program))

        def get_node_and_deps(self, node: fx.Node, program: torch.export.ExportedProgram) -> list[fx.Node]:
            is_between = all(map(is_dequant, node.all_input_nodes)) and [*map(is_quant, node.users)] == [True]
            is_integer = is_between and _has_integer_kernel(name, node)
            return super().get_node_and_deps(node, program) if is_integer else [node]

    return Config


def _folded(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """With all constants computed, but for the weights of layers that have work to do."""
    weights = torch.ops.quantized_decomposed.dequantize_per_channel
    live: set[fx.Node] = set()
    for node in program.graph.nodes:
        if node.name in program.graph_signature.user_inputs or not live.isdisjoint(node.all_input_nodes):
            live.add(node)
    for node in program.graph.find_nodes(op="call_function", target=weights.default):
        node.target = weights if live.isdisjoint(node.users) else weights.default
    return constant_prop_pass(program, custom_skip_targets={weights.default})


def _needed_passes(program: torch.export.ExportedProgram, passes: None) -> XNNPACKPassManager:
    """Each pass traces the whole graph again, whether or not it has work to do. This halves the time of an export."""
    names = {
        getattr(node.target, "__name__", "").removeprefix("aten.").partition(".")[0] for node in program.graph.nodes
    }
    manager = XNNPACKPassManager(program, passes)
    manager.passes = [each for each in manager.passes if names & _PASSES_FOR.get(each.__name__, names)]
    return manager


def serialize(program: torch.export.ExportedProgram) -> bytes:
    partitioner = XnnpackPartitioner([_with_integers(each) for each in config.ALL_PARTITIONER_CONFIGS])
    options = exir.EdgeCompileConfig(preserve_ops=list(KEPT_WHOLE), _check_ir_validity=False, _skip_dim_order=True)
    edge = exir.to_edge(_folded(program), compile_config=options)
    with mock.patch.object(xnnpack_preprocess, "XNNPACKPassManager", _needed_passes):
        return bytes(edge.to_backend(partitioner).to_executorch().buffer)


def load(content: bytes) -> Run:
    """In this process, which a file that has not been verified may crash."""
    return worker.load_in_executorch(content)
