"""Standard Q/DQ ONNX with integer weights."""

import glob
import os
import re
import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import DeduplicateHashedInitializersPass
from torch import Tensor, fx

from fxquant.errors import ExportError
from fxquant.export.faults import naming_the_op
from fxquant.export.interface import FreeDims
from fxquant.export.job import ExportJob, in_float32, quiet, require_captured
from fxquant.export.lowering import Primitives
from fxquant.export.onnx import qdq
from fxquant.export.onnx.branches import separate_branches
from fxquant.export.onnx.guards import make_guards_raise
from fxquant.export.onnx.names import name_dimensions
from fxquant.export.onnx.nodes import DOMAIN, OPSET
from fxquant.export.onnx.older_exporter import traced_model
from fxquant.export.onnx.optimizer import optimize, share_equals
from fxquant.export.onnx.pools import pad_for_ceil_mode
from fxquant.export.onnx.readers import runtime_of, verify_file
from fxquant.export.onnx.sizes import SIZE_TRANSLATIONS
from fxquant.export.onnx.stand_ins import TRANSLATIONS, StandIns
from fxquant.export.refusals import NO_SUCH_OPERATOR, TiedToSizes, places_in, untranslatable, users_line
from fxquant.export.taps import Taps
from fxquant.files import staged
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.state import isolated
from fxquant.integrations.torchvision import detectors
from fxquant.integrations.transformers.kv_cache import CachedJob
from fxquant.nn import WeightQuantizer
from fxquant.running.evaluator import progress
from fxquant.targets import target_of

Exporter = Callable[[ExportJob, Captured, list[str]], ir.Model]
_BRIDGE = ".bridge"
_LARGEST_PROTOBUF = 2**31 - 2**27  # with room for the graph itself


def export_onnx(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
    kv_cache: bool = False,
) -> Path:
    """Fold BatchNorm and write the student, or any captured float graph, as ONNX. Returns the path.

    The file takes the tensors of `example_inputs` and returns those of the result, both flattened in order.

    Args:
        free_dims: further free dimensions by input name, such as `{"x": {2: "height", 3: "width"}}`.
        free_batch: False fixes the batch size at the example's.
        verify: run the file against the student, in the runtime that it is for, before it is moved into place.
        kv_cache: for a causal language model, one file for the prompt and for each later token, with Optimum's names.
    """
    with staged_model(path) as draft, isolated(seed=0):
        free_batch &= runtime_of(info_of(require_captured(student)).target).takes_free_sizes
        if kv_cache:
            job: ExportJob = CachedJob(student, example_inputs, input_names, output_names, free_dims)
        else:
            job = ExportJob(student, example_inputs, input_names, free_dims, free_batch, storable)
        write_standard(job, job.output_names(output_names), draft, verify)
    return Path(path)


def write_standard(job: ExportJob, outputs: list[str], path: Path, verify: bool = True) -> ir.Model:
    """Through `torch.export`, or else through torch's older exporter, whose files are always verified."""
    if detectors.has_detector(job.model):
        with torch.no_grad():  # an R-CNN keeps the strides that it works out on its first call, as the file will
            (example := in_float32(job.interface.example)).on(job.model)
        job.taps = Taps(job.model, example)
        return _write(job, outputs, traced_model, path, verify=True)
    try:
        return _write(job, outputs, exported_model, path, verify)
    except TiedToSizes:
        raise
    except ExportError:
        with suppress(ExportError):
            return _write(job, outputs, traced_model, path, verify=True)
        with naming_the_op(job, lambda part: _write(part, part.output_names(None), exported_model, path, verify=True)):
            raise


def _write(job: ExportJob, outputs: list[str], exporter: Exporter, path: Path, verify: bool) -> ir.Model:
    steps = iter(progress(range(4), "exporting"))
    next(steps)
    primitives = (runtime := runtime_of(info_of(job.model).target)).primitives()
    primitives.rounds_more &= job.may_round_more
    stand_ins = StandIns(lowered := job.stateless(primitives))
    next(steps)
    with stand_ins.known():
        model = exporter(job, lowered, outputs)
    next(steps)
    stand_ins.spell_out(model.graph)
    share_equals(model)
    make_guards_raise(model.graph)
    pad_for_ceil_mode(model.graph)
    DeduplicateHashedInitializersPass()(model)  # a tied table
    job.rounds_more = any(map(_rounds_its_input, model.graph.all_nodes()))
    sources = {node.name: node.metadata_props.get("pkg.torch.onnx.stack_trace", "") for node in model.graph}
    is_narrow = any(each.grid.bits < 8 for each in job.model.modules() if isinstance(each, WeightQuantizer))
    # A converter for an NPU looks for the weights themselves.
    packs_weights = is_narrow and target_of(job.model).allows_float
    qdq.finish(model, packs_weights, runtime.tunings)
    separate_branches(model.graph)
    name_dimensions(model, job.interface)
    model.opset_imports.pop(DOMAIN, None)
    model.opset_imports.update(
        {node.domain: 1 for node in model.graph.all_nodes() if node.domain not in model.opset_imports}
    )
    save(model, path)
    next(steps)
    try:
        # Nothing else would show that an opaque module's branch was frozen, or that a kernel rounds too coarsely.
        if verify or job.has_python or job.rounds_more:
            verify_file(job, path)
    except ExportError as error:
        if job.rounds_more:
            job.may_round_more = False
            model = _write(job, outputs, exporter, path, verify)
            warnings.warn(f"the file has slower float kernels, since with integer ones {error}", stacklevel=4)
            return model
        blamed = (sources[word] for word in re.findall(r"\w+", error.args[0]) if word in sources)
        if line := users_line(lowered, places_in(next(blamed, ""))):
            raise ExportError(f"{error.args[0]}\nThat node is from {line}. {NO_SUCH_OPERATOR}.") from error
        raise
    if job.taps.names:
        job.taps.remove_from(model)
        save(model, path)
    next(steps, None)
    return model


def _rounds_its_input(node: ir.Node) -> bool:
    return node.op_type == "DynamicQuantizeLSTM" or bool(node.attributes.get_int("accuracy_level"))


def storable(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x  # NumPy, and so most callers of a runtime, have no bfloat16


def exported_model(job: ExportJob, lowered: Captured, outputs: list[str]) -> ir.Model:
    program = job.exported(lowered, runtime_of(info_of(job.model).target).forms)
    options: Any = {"input_names": job.interface.names, "output_names": outputs, "opset_version": OPSET}
    options["custom_translation_table"] = TRANSLATIONS | SIZE_TRANSLATIONS
    try:
        with quiet():
            exported = torch.onnx.export(program, **options, optimize=False, verbose=False)
            assert exported is not None
            optimize(exported.model)
    except Exception as error:
        raise untranslatable(lowered, error) from error
    return exported.model


def translate(job: ExportJob, output_names: Sequence[str] | None, primitives: Primitives) -> ir.Model:
    """With each node as `primitives` spell it, and no last touches."""
    model = exported_model(job, job.stateless(primitives), job.output_names(output_names))
    share_equals(model)
    separate_branches(model.graph)
    name_dimensions(model, job.interface)
    return model


def is_large(model: ir.Model) -> bool:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor) > _LARGEST_PROTOBUF


def save(model: ir.Model, path: Path) -> None:
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if is_large(model) else None)


@contextmanager
def staged_model(path: str | os.PathLike[str]) -> Iterator[Path]:
    """As `staged`. A graph and its data file cannot be replaced at one stroke, so a bridge stands in meanwhile.

    The bridge is the new graph with its weights under another name. At every moment the graph has its own weights.
    """
    with staged(path) as draft:
        yield draft
        folder, data = draft.parents[1], f"{draft.name}.data"
        if draft.with_name(data).exists() and (folder / data).exists():
            with staged(path) as bridge:
                ir.save(ir.load(draft, "protobuf"), bridge, "protobuf", f"{data}.{secrets.token_hex(4)}{_BRIDGE}")
    for leftover in folder.glob(f"{glob.escape(data)}.*{_BRIDGE}"):
        leftover.unlink(missing_ok=True)
