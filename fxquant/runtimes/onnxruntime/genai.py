"""What onnxruntime-genai needs in a causal model's folder: its config, and a graph that it runs faster."""

import json
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fxquant.errors import ExportError
from fxquant.export.checking import Draft
from fxquant.export.onnx.reader import OnnxReader
from fxquant.integrations.transformers.folder import MODEL, external_data_of
from fxquant.integrations.transformers.kv_cache import KvCacheJob
from fxquant.runtimes.onnxruntime.shared_cache import share_cache

_OWN_GRAPH = "onnx/model_genai.onnx"
_USUAL_MAX_LENGTH = 4096  # A shared cache is allocated whole, and for a model's longest text it may take gigabytes.
_CONTEXT_WITHOUT_LIMIT = 4096  # genai needs a number, also for a model that names no longest text.
# The settings of `generate` that genai has too, under the same names, each with the default of transformers.
_SEARCH_DEFAULTS = {
    "do_sample": False,
    "length_penalty": 1.0,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
}


def add_genai_files(folder: Path, job: KvCacheJob, reader: OnnxReader, student: Any) -> None:
    """`job` has written the folder's ONNX file. genai runs that file if it can get no graph of its own."""
    file = _OWN_GRAPH if _write_own_graph(folder, job, reader) else MODEL
    _write_config(folder, file, student.config.get_text_config(), getattr(student, "generation_config", None))


def _write_own_graph(folder: Path, job: KvCacheJob, reader: OnnxReader) -> bool:
    """Both graphs read their weights from one file. An older ONNX Runtime fails the check."""
    main, own = folder / MODEL, folder / _OWN_GRAPH
    if not share_cache(ir.load(main)):
        return False
    if not external_data_of(main).exists():
        ir.save(ir.load(main), main, external_data=external_data_of(main).name)
    model = ir.load(main)
    share_cache(model)
    ir.save(model, own)
    rounds = any(map(reader.dialect.rounds_float_input, model.graph.all_nodes()))
    try:
        reader.require_right(Draft(job.continuing_one_row(), own, rounds_float_inputs=rounds))
    except ExportError:
        own.unlink()
        return False
    return True


def _write_config(folder: Path, file: str, config: Any, generation_config: Any) -> None:
    graph = ir.load(folder / file).graph
    keys = [value for value in graph.inputs if str(value.name).endswith(".key")]
    _, heads, _, width = list(keys[0].shape or ())
    vocabulary = list(graph.outputs[0].shape or ())[-1]
    context = getattr(config, "max_position_embeddings", None) or _CONTEXT_WITHOUT_LIMIT

    def setting(name: str, default: Any) -> Any:
        given = (getattr(each, name, None) for each in (generation_config, config))
        return next((value for value in given if value is not None), default)

    end = setting("eos_token_id", 0)
    first_end = end[0] if isinstance(end, list) else end
    decoder = {
        "filename": file,
        "session_options": {"provider_options": []},
        "head_size": width,
        "hidden_size": config.hidden_size,
        "num_attention_heads": getattr(config, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": len(keys),
        "inputs": {name: name for name in ("input_ids", "attention_mask", "position_ids")}
        | {f"past_{part}_names": f"past_key_values.%d.{part}" for part in ("key", "value")},
        "outputs": {"logits": "logits"} | {f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")},
    }
    model = {
        "type": "decoder",
        "vocab_size": vocabulary,
        "context_length": context,
        "bos_token_id": setting("bos_token_id", first_end),
        "eos_token_id": end,
        "pad_token_id": setting("pad_token_id", first_end),
        "decoder": decoder,
    }
    search = {name: setting(name, default) for name, default in _SEARCH_DEFAULTS.items()}
    search |= {"max_length": min(context, _USUAL_MAX_LENGTH), "past_present_share_buffer": file == _OWN_GRAPH}
    (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": search}, indent=2) + "\n", "utf-8")
