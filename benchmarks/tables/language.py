"""A causal language model with its KV cache, beside llama.cpp.

Each file is scored in its own runtime, against that runtime's float file. The seconds of llama.cpp include its
importance matrix, and leave out the float file that it starts from. fxquant's include the export and its check.
"""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import onnxruntime
import torch
import transformers
from torch import Tensor

import fxquant as fq
from benchmarks.bench import Bench, Table, figure, megabytes
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.measures import costs_of, in_turns
from benchmarks.prose import token_rows
from benchmarks.versus_dynamic import kl, opened

MODEL, TITLE, PRE_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M", "smollm"
_LENGTH, _CACHED = 128, 64
_MIXED_BITS = 5.6  # The file then has the size of llama.cpp's Q4_K_M.
_TINY_BITS = 7.6  # A model of one layer is mostly its embedding, which keeps 8 bits.
_PAIRS = {"Q4_1": "w4g32", "Q4_K_M": "mixed", "Q8_0": "default"}
"""llama.cpp's types, each with fxquant's setting of a like size."""
_TITLES = {"w4g32": '`"w4g32"`', "mixed": f"mixed, {_MIXED_BITS} bits", "default": "default"}
_FILE = "model.onnx"


def downloaded(folder: Path, layers: int | None) -> None:
    """With `layers`, the model keeps only that many."""
    source = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shutil.copytree(source, folder / "model", ignore=shutil.ignore_patterns("onnx", "runs"))
    if layers:
        config = json.loads((folder / "model/config.json").read_text()) | {"num_hidden_layers": layers}
        transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=layers).save_pretrained(
            folder / "model"
        )
        (folder / "model/config.json").write_text(json.dumps(config))


def checkpoint(bench: Bench) -> Path:
    return bench.run(downloaded, bench.sized(None, 1), tool="transformers")["folder"] / "model"


def token_files(folder: Path, source: Path, other_text: Path, calibrated: int, scored: int) -> None:
    prose = token_rows(str(source), scored + calibrated, _LENGTH)
    other = token_rows(str(source), scored, _LENGTH, other_text.read_text("utf-8"))
    torch.save({"calibration": prose[scored:], "like": prose[:scored], "other": other}, folder / "rows.pt")


def by_llama_cpp(folder: Path, source: Path, tokens: Path, programs: Path) -> dict[str, Any]:
    text = transformers.AutoTokenizer.from_pretrained(source).decode(torch.load(tokens)["calibration"].flatten())
    seconds = LlamaCpp(programs, folder, _LENGTH).write(source, PRE_TOKENIZER, text, list(_PAIRS))
    return {path.stem: {"MB": megabytes(path), "seconds": own} for path, own in seconds.items()}


def score_in_llama_cpp(_: Path, source: Path, tokens: Path, programs: Path, files: Path) -> dict[str, Any]:
    rows, decode = torch.load(tokens), transformers.AutoTokenizer.from_pretrained(source).decode
    rival, paths = LlamaCpp(programs, files, _LENGTH), [files / f"{name}.gguf" for name in _PAIRS]
    found: dict[str, Any] = {name: {} for name in _PAIRS}
    for kind in ("like", "other"):
        errors = rival.divergences(paths, decode(rows[kind].flatten()), len(rows[kind]))
        for name, error in zip(_PAIRS, errors, strict=True):
            found[name][kind] = error
    return found


def language_file(
    folder: Path, source: Path, tokens: Path, setting: str, bits: float | None = None
) -> dict[str, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    rows = torch.load(tokens)["calibration"]
    example, data = {"input_ids": rows[:2, :16]}, [{"input_ids": x} for x in rows.split(8)]

    def student() -> torch.nn.Module:
        if setting == "float":
            return fq.capture(model, example)
        if setting == "default":
            return fq.quantize(model, example, data)
        if setting == "mixed":
            overrides = fq.choose_precisions(model, example, data, bits=bits)
            return fq.quantize(model, example, data, overrides=overrides)
        return fq.quantize(model, example, data, setting)

    return costs_of(lambda: fq.export_onnx(student(), example, folder / _FILE, kv_cache=True))


def _cache_shapes(path: Path) -> list[list[int]]:
    return [port.shape for port in onnxruntime.InferenceSession(path).get_inputs()[3:]]


def _inputs(ids: Tensor, cache_shapes: list[list[int]], cached: int = 0) -> list[Tensor]:
    positions = torch.arange(cached + ids.shape[1])[None]
    past = (torch.zeros(1, heads, cached, width) for _, heads, _, width in cache_shapes)
    return [ids, torch.ones_like(positions), positions[:, cached:], *past]


def score_language_files(_: Path, paths: dict[str, Path], tokens: Path) -> dict[str, dict[str, float]]:
    runs, shapes = {setting: opened(path) for setting, path in paths.items()}, _cache_shapes(paths["default"])
    in_float, rows = runs.pop("float"), torch.load(tokens)
    errors = {setting: {"like": 0.0, "other": 0.0} for setting in runs}
    scored = slice(_LENGTH // 2, -1)  # These are the positions that llama-perplexity scores.
    for kind in ("like", "other"):
        for prompt in (_inputs(row, shapes) for row in rows[kind].split(1)):
            exact = in_float(prompt)[0][:, scored]
            for setting, run in runs.items():
                errors[setting][kind] += float(kl(exact, run(prompt)[0][:, scored])) / len(rows[kind])
    return errors


def time_language_files(_: Path, paths: dict[str, Path], tokens: Path) -> dict[str, dict[str, float]]:
    runs, shapes = {setting: opened(path) for setting, path in paths.items()}, _cache_shapes(paths["default"])
    row = torch.load(tokens)["like"][:1]
    cases = {"token": (_inputs(row[:, :1], shapes, _CACHED), 30), "prompt": (_inputs(row[:, :_CACHED], shapes), 5)}
    return {
        case: in_turns({setting: partial(run, x) for setting, run in runs.items()}, rounds)
        for case, (x, rounds) in cases.items()
    }


def _tokens(bench: Bench) -> Path:
    counts = bench.sized((64, 24), (4, 2))
    return (
        bench.run(token_files, checkpoint(bench), bench.other_text, *counts, tool="transformers")["folder"] / "rows.pt"
    )


def llama_cpp_figures(bench: Bench) -> dict[str, dict[str, Any]]:
    program = shutil.which("llama-quantize", path=bench.llama_cpp)
    if program is None:
        raise FileNotFoundError("llama-quantize was not found; give the folder of llama.cpp's programs as --llama-cpp")
    given = checkpoint(bench), _tokens(bench), Path(program).resolve().parent
    made = bench.run(by_llama_cpp, *given, tool="gguf")
    errors = bench.run(score_in_llama_cpp, *given, made["folder"], tool="gguf")
    return {name: made[name] | errors[name] for name in _PAIRS}


def language(bench: Bench) -> Table:
    theirs, source, tokens = llama_cpp_figures(bench), checkpoint(bench), _tokens(bench)
    made = {setting: bench.run(language_file, source, tokens, setting) for setting in ("float", "w4g32", "default")}
    made["mixed"] = bench.run(language_file, source, tokens, "mixed", bench.sized(_MIXED_BITS, _TINY_BITS))
    paths = {setting: result["folder"] / _FILE for setting, result in made.items()}
    errors = bench.run(score_language_files, paths, tokens)
    times = bench.run(time_language_files, paths, tokens, alone=True)

    def cells(own: dict[str, Any]) -> list[str]:
        return [own["MB"], figure(own["like"]), figure(own["other"]), f"{own['seconds']:.0f}"]

    table = Table(["File", "MB", "KL, like text", "KL, unlike text", "Seconds to make", "A token", "A prompt"])
    ours = {setting: {**made[setting], **errors[setting], "MB": megabytes(paths[setting])} for setting in _TITLES}
    for kind, setting in _PAIRS.items():
        shares = [f"{times[case][setting] / times[case]['float']:.2f}" for case in ("token", "prompt")]
        table.rows.append([f"llama.cpp {kind}", *cells(theirs[kind]), "", ""])
        table.rows.append([f"fxquant, {_TITLES[setting]}", *cells(ours[setting]), *shares])
    for kind, cell, measure in (
        ("Q4_K_M", "other", "KL, unlike text"),
        ("Q8_0", "other", "KL, unlike text"),
        ("Q4_K_M", "seconds", "seconds to make"),
    ):
        own = ours[_PAIRS[kind]]
        job = f"{TITLE}, {float(own['MB']):.0f} MB"
        table.add_headline(job, measure, own[cell], {f"llama.cpp {kind}": theirs[kind][cell]})
    return table
