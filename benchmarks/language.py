"""A causal language model with its cache, beside llama.cpp and ONNX Runtime's `MatMulNBits` quantizer.

Each file is scored in its own runtime, on text like the calibration text and on other text.
"""

import argparse
import logging
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import torch
import transformers
from tabulate import tabulate

import fxquant as fq
from benchmarks.measures import in_turns
from benchmarks.prose import token_rows
from benchmarks.versus_dynamic import folded, kl, opened

LENGTH, SCORED_ROWS, CACHED = 128, 24, 64
NBITS = "MatMulNBits"
HEADERS = ("MB", "KL, like text", "KL, other text", "a token", "a prompt", "CPU seconds", "with export", "peak GB")
Row = dict[str, str]


def _write_rival(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # It names every node.
    rival = MatMulNBitsQuantizer(folded(path.with_name("float.onnx"), path), block_size=32, accuracy_level=4)
    rival.process()
    onnx.save(rival.model.model, path)


def _student(setting: str, model: torch.nn.Module, example: dict, data: list[dict]) -> torch.nn.Module:
    """`setting` is "float", "default", a precision, one with ", no data" after it, or a budget such as "5.6 bits"."""
    if setting == "float":
        return fq.capture(model, example)
    if setting == "default":
        return fq.quantize(model, example, data)
    if setting.endswith(" bits"):
        overrides = fq.choose_precisions(model, example, data, bits=float(setting.removesuffix(" bits")))
        return fq.quantize(model, example, data, overrides=overrides)
    precision = setting.removesuffix(", no data")
    return fq.quantize(model, example, data if precision == setting else None, precision)


def _write(setting: str, name: str, rows: torch.Tensor, path: Path) -> Row:
    """In a process of its own, for its peak of memory."""
    if setting == NBITS:
        _write_rival(path)
        return {}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    example, started = {"input_ids": rows[:2, :16]}, time.process_time()
    student = _student(setting, model, example, [{"input_ids": x} for x in rows.split(8)])
    costs = {"CPU seconds": f"{time.process_time() - started:.0f}"}
    fq.export_onnx(student, example, path, kv_cache=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return costs | {"with export": f"{time.process_time() - started:.0f}", "peak GB": f"{peak:.1f}"}


def _in_onnxruntime(paths: dict[str, Path], texts: dict[str, torch.Tensor]) -> dict[str, Row]:
    runs = {setting: opened(path) for setting, path in paths.items()}
    ports = onnxruntime.InferenceSession(paths["float"]).get_inputs()[3:]
    table = {setting: {"MB": f"{path.stat().st_size / 1e6:.1f}"} for setting, path in paths.items()}

    def inputs(ids: torch.Tensor, cached: int = 0) -> list[torch.Tensor]:
        positions = torch.arange(cached + ids.shape[1])[None]
        past = (torch.zeros(1, port.shape[1], cached, port.shape[3]) for port in ports)
        return [ids, torch.ones_like(positions), positions[:, cached:], *past]

    scored = slice(LENGTH // 2, -1)  # These are the positions that llama-perplexity scores.
    for header, rows in texts.items():
        errors = {setting: 0.0 for setting in runs if setting != "float"}
        for prompt in map(inputs, rows.split(1)):
            exact = runs["float"](prompt)[0][:, scored]
            for setting in errors:
                errors[setting] += float(kl(exact, runs[setting](prompt)[0][:, scored])) / len(rows)
        for setting, error in errors.items():
            table[setting][header] = f"{error:.3g}"

    cases = {"a token": (inputs(rows[:1, :1], CACHED), 30), "a prompt": (inputs(rows[:1, :CACHED]), 5)}
    for header, (x, rounds) in cases.items():
        times = in_turns({setting: partial(run, x) for setting, run in runs.items()}, rounds, time.process_time)
        for setting, seconds in times.items():
            table[setting][header] = f"{seconds / times['float']:.2f}"
    return table


def _in_llama_cpp(
    options: argparse.Namespace, folder: Path, calibration: torch.Tensor, texts: dict[str, torch.Tensor]
) -> dict[str, Row]:
    from benchmarks.llama_cpp import LlamaCpp

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rival = LlamaCpp(options.llama_cpp, folder, LENGTH)
    seconds = rival.write(options.model, options.pre_tokenizer, tokenizer.decode(calibration.flatten()), options.types)
    table = {path: {"MB": f"{path.stat().st_size / 1e6:.1f}", "with export": f"{s:.0f}"} for path, s in seconds.items()}
    for header, rows in texts.items():
        errors = rival.divergences([*table], tokenizer.decode(rows.flatten()), len(rows))
        for path, error in zip(table, errors, strict=True):
            table[path][header] = f"{error:.3g}"
    return {f"llama.cpp {path.stem}": row for path, row in table.items()}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--settings", nargs="*", default=[NBITS, "w4g32", "w4g32, no data", "5.6 bits", "default", "w8a8"])
    add("--tokens", type=int, default=8192, help="to quantize on")
    add("--other", type=Path, required=True, help="a second source of text, unlike Python's help")
    add("--llama-cpp", type=Path, help="the folder with llama-imatrix, llama-quantize and llama-perplexity")
    add("--types", nargs="+", default=["Q4_1", "Q4_K_M", "Q8_0"], help="llama.cpp's")
    add("--pre-tokenizer", default="smollm", help="llama.cpp's name for how the model's tokenizer splits words")
    add("--keep", type=Path, help="a folder that keeps the files, so that fxquant's are made only once")
    return parser.parse_args()


def main() -> None:
    options = _options()
    prose = token_rows(options.model, SCORED_ROWS + options.tokens // LENGTH, LENGTH)
    like, calibration = prose[:SCORED_ROWS], prose[SCORED_ROWS:]
    other = token_rows(options.model, SCORED_ROWS, LENGTH, options.other.read_text("utf-8"))
    texts = {"KL, like text": like, "KL, other text": other}
    table: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch)
        if options.llama_cpp:
            table |= _in_llama_cpp(options, folder, calibration, texts)
        if options.settings:
            paths = {setting: folder / f"{setting}.onnx" for setting in ("float", *options.settings)}
            costs = {}
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                for setting, path in paths.items():
                    if not path.exists():
                        costs[setting] = pool.submit(_write, setting, options.model, calibration, path).result()
            table |= {setting: row | costs.get(setting, {}) for setting, row in _in_onnxruntime(paths, texts).items()}
    rows = [[tool, *(row.get(header, "") for header in HEADERS)] for tool, row in table.items()]
    print(tabulate(rows, (options.model, *HEADERS), "github", disable_numparse=True))


if __name__ == "__main__":
    main()
