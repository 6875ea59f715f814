"""A model of the Llama family through llama.cpp's own quantizer, scored by its own `llama-perplexity`."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import gguf
import torch
import transformers

from benchmarks.measures import cpu_seconds


def _interleaved(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers rotates channel i of a head with channel i + width / 2, and llama.cpp rotates neighbours."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _write_float(source: Path, pre_tokenizer: str, path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = model.config
    if config.model_type != "llama":
        raise SystemExit(f"only a Llama is written for llama.cpp here, and {source} is a {config.model_type}")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for key, weight in model.named_parameters():
        if count := heads.get(key.split(".")[-2]):
            weight = _interleaved(weight, count)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, programs: Path, folder: Path, length: int) -> None:
        self._programs, self._folder = programs, folder
        self._reading = ["--ctx-size", length, "--batch-size", length, "--threads", 1]
        self._float = folder / "float.gguf"

    def _run(self, program: str, *arguments: object) -> str:
        command = [str(word) for word in (self._programs / program, *arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr

    def _saved(self, name: str, text: str) -> Path:
        path = self._folder / f"{name}.txt"
        path.write_text(text, "utf-8")
        return path

    def write(self, source: Path, pre_tokenizer: str, text: str, types: Sequence[str]) -> dict[Path, float]:
        """Each type's file, and its CPU seconds with those of the importance matrix, which comes from `text`."""
        _write_float(source, pre_tokenizer, self._float)
        matrix = self._folder / "importance.gguf"
        started = cpu_seconds()
        reading = ["--model", self._float, "--file", self._saved("calibration", text), *self._reading]
        self._run("llama-imatrix", *reading, "--no-ppl", "--output", matrix)
        for_matrix = cpu_seconds() - started
        seconds = {}
        for kind in types:
            path, started = self._folder / f"{kind}.gguf", cpu_seconds()
            self._run("llama-quantize", "--imatrix", matrix, self._float, path, kind, 1)
            seconds[path] = for_matrix + cpu_seconds() - started
        return seconds

    def divergences(self, paths: Sequence[Path], text: str, rows: int) -> list[float]:
        """The KL divergence of each file from the float one, over the second half of each row of `text`."""
        logits = self._folder / "float.logits"
        reading = ["--file", self._saved("scored", text), *self._reading, "--chunks", rows]
        reading += ["--kl-divergence-base", logits]
        self._run("llama-perplexity", "--model", self._float, *reading)
        outputs = [self._run("llama-perplexity", "--model", path, *reading, "--kl-divergence") for path in paths]
        return [float(re.findall(r"Mean\s+KLD:\s+(\S+)", output)[0]) for output in outputs]
