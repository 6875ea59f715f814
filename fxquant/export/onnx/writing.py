"""From a lowered student to a finished ONNX graph, through one exporter."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from fxquant.export.job import ExportJob
from fxquant.export.lowering import Primitives
from fxquant.export.onnx.branches import separate_branches
from fxquant.export.onnx.decompositions import OnnxDecompositions
from fxquant.export.onnx.direct import direct_model
from fxquant.export.onnx.finishing import deduplicate, finish
from fxquant.export.onnx.guards import make_guards_raise
from fxquant.export.onnx.macro_ops import MacroOps
from fxquant.export.onnx.names import name_dimensions
from fxquant.export.onnx.nodes import DOMAIN
from fxquant.export.onnx.older_exporter import traced_model
from fxquant.export.onnx.pools import pad_for_ceil_mode
from fxquant.export.onnx.primitives import QuantizeDequantize
from fxquant.export.onnx.small_formats import store_small_formats
from fxquant.graph.module import Captured
from fxquant.nn import WeightQuantizer
from fxquant.running.progress import progress
from fxquant.targets import target_of


@dataclass(frozen=True)
class Dialect:
    """How the ONNX that one runtime runs best differs from the plain Q/DQ."""

    primitives: type[Primitives] = QuantizeDequantize
    decompositions: type[OnnxDecompositions] = OnnxDecompositions
    tunings: tuple[Callable[[ir.Graph], None], ...] = ()
    """Last edits to the graph that only this runtime needs, or gains by."""
    rounds_float_input: Callable[[ir.Node], bool] = lambda node: False
    """Whether a node's kernel rounds an input that the student leaves float."""
    has_microscaling_types: bool = False
    """Whether the runtime reads FLOAT4E2M1 and FLOAT8E8M0. Otherwise block formats are stored in bytes."""


@dataclass(frozen=True)
class Attempt:
    """One way to write the file."""

    uses_older_exporter: bool = False
    may_round_float_inputs: bool = True


@dataclass(frozen=True)
class WrittenModel:
    model: ir.Model
    lowered: Captured
    stack_traces: dict[str | None, str]
    """Where each node came from, by its name. The finished graph no longer says."""
    rounds_float_inputs: bool


def build(job: ExportJob, dialect: Dialect, attempt: Attempt) -> WrittenModel:
    steps = iter(progress(range(3), "exporting"))
    next(steps)
    primitives = dialect.primitives()
    primitives.may_round_float_inputs &= attempt.may_round_float_inputs
    lowered = job.stateless(primitives)
    macro_ops = MacroOps(lowered)

    next(steps)
    with macro_ops.active():
        if attempt.uses_older_exporter:
            model = traced_model(job, lowered, job.output_names)
        else:
            direct = direct_model(job, lowered, dialect.decompositions)
            model = direct or _exported_model(job, lowered, dialect.decompositions)

    next(steps)
    macro_ops.expand(model.graph)
    deduplicate(model)
    make_guards_raise(model.graph)
    pad_for_ceil_mode(model.graph)
    DeduplicateHashedInitializersPass()(model)  # A tied embedding is then stored once.
    schemes = [each.scheme for each in job.model.modules() if isinstance(each, WeightQuantizer)]
    store_small_formats(model, schemes, dialect.has_microscaling_types)
    rounds_float_inputs = any(map(dialect.rounds_float_input, model.graph))
    stack_traces = {node.name: node.metadata_props.get("pkg.torch.onnx.stack_trace", "") for node in model.graph}
    finish(model, _packs_weights(job.model), dialect.tunings)
    separate_branches(model.graph)
    name_dimensions(model, job.interface)
    _declare_domains(model)
    next(steps, None)
    return WrittenModel(model, lowered, stack_traces, rounds_float_inputs)


def build_unfinished(job: ExportJob, primitives: Primitives) -> ir.Model:
    """The graph with each node as `primitives` write it, and without the last touches."""
    model = _exported_model(job, job.stateless(primitives), OnnxDecompositions)
    deduplicate(model)
    separate_branches(model.graph)
    name_dimensions(model, job.interface)
    return model


def _exported_model(job: ExportJob, lowered: Captured, decompositions: type[OnnxDecompositions]) -> ir.Model:
    from fxquant.export.onnx.exporter import exported_model

    return exported_model(job, lowered, decompositions)


def _packs_weights(student: Captured) -> bool:
    """A target without float ops is an NPU, whose converter looks for the weights themselves."""
    is_narrow = any(each.grid.bits < 8 for each in student.modules() if isinstance(each, WeightQuantizer))
    return is_narrow and target_of(student).allows_float


def _declare_domains(model: ir.Model) -> None:
    model.opset_imports.pop(DOMAIN, None)
    for node in model.graph.all_nodes():
        model.opset_imports.setdefault(node.domain, 1)
