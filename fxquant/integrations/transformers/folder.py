"""A folder that Optimum, sentence-transformers and transformers.js load as it is."""

import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from torch import Tensor, nn

from fxquant.errors import ConfigError, ExportError, ModelError
from fxquant.export.checking import Draft
from fxquant.export.interface import input_names_of
from fxquant.export.job import ExportJob
from fxquant.export.onnx.reader import OnnxReader
from fxquant.export.onnx.saving import save
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.module import Captured
from fxquant.graph.state import rounding_once
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.integrations.transformers import side_files
from fxquant.integrations.transformers.axes import MASK, dynamic_axes
from fxquant.integrations.transformers.encoder_decoder import EncoderDecoder, is_encoder_decoder
from fxquant.integrations.transformers.kv_cache import KvCacheJob, is_causal_student
from fxquant.integrations.transformers.merging import loosen_past_shapes, merged_decoder
from fxquant.nn import quantizers_off
from fxquant.tracing.source_lines import warn

MODEL = "onnx/model.onnx"
ENCODER = "onnx/encoder_model.onnx"
DECODER = "onnx/decoder_model_merged.onnx"
_HIDDEN_STATE = "last_hidden_state"
_ADVICE_ON_SIZES = re.compile(r"To fix that size, [^.\n]*")
_NEEDS_SIZES = "A folder needs that size dynamic. Try another precision, or export_onnx for one file of fixed sizes"
_NO_SUFFIX = "fp32"
"""transformers.js takes a `dtype` only for a suffix of the file's name. This one stands for none."""


def write_folder(
    student: Captured,
    example: Call,
    folder: Path,
    tokenizer: Any,
    reader: OnnxReader,
    last_logits: bool,
    verify: bool,
    add_causal_files: Callable[[KvCacheJob], None],
) -> None:
    """Fill the empty `folder`. For a causal model, `add_causal_files` gets the job that has written the ONNX file.

    All that can be refused cheaply is refused before an ONNX file is written.
    """
    config = _config_of(student)
    generates = is_causal_student(student) or is_encoder_decoder(student)
    if last_logits and not is_causal_student(student):
        raise ConfigError("last_logits=True is for a causal language model")
    names = _input_names(student, example)
    origin = side_files.Origin(config)
    preprocessors = side_files.Preprocessors(
        tokenizer,
        origin,
        needs_tokenizer=generates or "input_ids" in names,
        needs_extractor=any(x.is_floating_point() for x in tensors_in(example)),
    )
    preprocessors.save(folder)
    side_files.save_configs(folder, config, getattr(student, "generation_config", None) if generates else None)

    (folder / MODEL).parent.mkdir()
    if is_causal_student(student):
        causal = KvCacheJob(student, example, last_logits)
        with rounding_once(causal.reference):  # The further files are verified against the same weights.
            _produce(reader, causal, folder / MODEL, verify)
            _rename_external_data(folder / MODEL)
            add_causal_files(causal)
    elif is_encoder_decoder(student):
        jobs = EncoderDecoder(student, example, preprocessors.sizes_vary())
        _produce(reader, jobs.encoder(), folder / ENCODER, verify)
        _write_decoder(jobs, config, folder / DECODER, reader, verify)
    else:
        _require_all_inputs(names, config, preprocessors.tokenizer)
        job = _plain_job(student, example, names, preprocessors.sizes_vary(), reader)
        if _HIDDEN_STATE in job.output_names:
            side_files.copy_sentence_modules(folder, origin)
        _produce(reader, job, folder / MODEL, verify)
    for file in folder.glob("onnx/*.onnx"):
        _rename_external_data(file)
    _finish_folder(folder)


def _finish_folder(folder: Path) -> None:
    """Tell transformers.js how the files are named, and remove what is the user's own."""
    settings: dict[str, Any] = {"dtype": _NO_SUFFIX}
    if external := [file.name for file in sorted(folder.glob("onnx/*.onnx")) if external_data_of(file).exists()]:
        settings["use_external_data_format"] = dict.fromkeys(external, 1)
    side_files.update_json(folder / "config.json", {"transformers.js_config": settings})
    side_files.remove_origins(folder)


def _produce(reader: OnnxReader, job: ExportJob, path: Path, verify: bool) -> ir.Model:
    """An error names the file, and gives no advice on options that a folder lacks."""
    try:
        return reader.produce(job, path, verify)
    except ExportError as error:
        problem = _ADVICE_ON_SIZES.sub(_NEEDS_SIZES, str(error))
        error.args = (f"`{path.name}`: {problem}",)
        raise


def _config_of(student: nn.Module) -> Any:
    """The transformer may lie inside another module, as it does in a model of sentence-transformers."""
    for module in student.modules():
        config = getattr(module, "config", None)
        if hasattr(config, "to_json_string"):
            return config
    raise ModelError("export_pretrained is for a model of transformers, and this has no `config`; use export_onnx")


def _input_names(student: Captured, example: Call) -> list[str]:
    """sentence-transformers passes its inputs as one dict, whose keys are then the names."""
    if len(example.args) == 1 and isinstance(example.args[0], Mapping) and not example.kwargs:
        return [name for name, x in example.args[0].items() if isinstance(x, Tensor)]
    return input_names_of(student, example)


def _require_all_inputs(names: list[str], config: Any, tokenizer: Any) -> None:
    """The tools pass only the inputs that a file has, and do not miss the others."""
    if "labels" in names:
        raise ConfigError(
            "Optimum and the other tools never pass `labels`; quantize and export with an example that has none"
        )
    if "input_ids" not in names:
        return
    if MASK not in names and (tokenizer is None or MASK in tokenizer.model_input_names):
        raise ConfigError(
            f"without `{MASK}`, the file would take a batch's padding for text. Quantize and export with an example "
            "that has all that the tokenizer returns"
        )
    has_segments = getattr(config, "type_vocab_size", 0) > 1
    if has_segments and "token_type_ids" not in names:
        warn("the example has no `token_type_ids`, so the file is right for single texts, but not for pairs")


def _plain_job(student: Captured, example: Call, names: list[str], sizes_vary: bool, reader: OnnxReader) -> ExportJob:
    example = map_tensors(Tensor.cpu, example)
    on_cpu = copy_on_cpu(student)
    with quantizers_off(on_cpu):
        axes = dynamic_axes(on_cpu, example, names, sizes_vary)
    free_dims = dict(zip(names, axes.free, strict=True))
    job = ExportJob(
        student, example, input_names=names, free_dims=free_dims, free_batch=False, as_stored=reader.as_stored
    )
    if job.output_names[0] in ("output", "output_0"):
        raise ConfigError("the tools find outputs by name; quantize a model that returns a dict or a ModelOutput")
    job.output_names = [_HIDDEN_STATE if name == "token_embeddings" else name for name in job.output_names]
    return job


def _write_decoder(jobs: EncoderDecoder, config: Any, path: Path, reader: OnnxReader, verify: bool) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as parts:
        projection = _produce(reader, jobs.projection(), Path(parts, "decoder_projections.onnx"), verify)
        step_job = jobs.step()
        step = _produce(reader, step_job, Path(parts, "decoder_step.onnx"), verify)
        model = merged_decoder(projection, step)
        sizes = getattr(config, "decoder", config)
        heads = getattr(sizes, "num_attention_heads", 1)
        loosen_past_shapes(model, heads, getattr(sizes, "hidden_size", 0) // heads)
        save(model, path)
    if verify:
        rounds = any(map(reader.dialect.rounds_float_input, model.graph.all_nodes()))
        reader.require_right(Draft(jobs.merged(step_job), path, rounds_float_inputs=rounds))


def external_data_of(file: Path) -> Path:
    """The tools look for the weights of `model.onnx` in `model.onnx_data`."""
    return file.with_name(f"{file.name}_data")


def _rename_external_data(file: Path) -> None:
    data = file.with_name(f"{file.name}.data")
    if not data.exists():
        return
    renamed = data.rename(external_data_of(file))
    model = ir.load(file)
    for graph in model.graphs():
        for value in graph.initializers.values():
            old = value.const_value
            if isinstance(old, ir.ExternalTensor):
                place = (renamed.name, old.offset, old.length)
                value.const_value = ir.ExternalTensor(*place, old.dtype, shape=old.shape, name=str(value.name))
    ir.save(model, file)
    onnx.checker.check_model(file)
