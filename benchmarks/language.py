"""A causal language model with its cache, beside ONNX Runtime's `MatMulNBits` quantizer at 4 bits."""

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

LENGTH, HELD_OUT, CACHED = 128, 16, 64
RIVALS = {"MatMulNBits": None, "MatMulNBits, accuracy_level=4": 4}


def _peak() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f}"


def _write(tool: str, name: str, rows: torch.Tensor, path: Path) -> tuple[str, ...]:
    """In a process of its own, for its peak of memory."""
    if tool in RIVALS:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        logging.disable(logging.INFO)  # it names every node
        source = folded(path.with_name("float.onnx"), path)
        (rival := MatMulNBitsQuantizer(source, block_size=32, accuracy_level=RIVALS[tool])).process()
        onnx.save(rival.model.model, path)
        return ()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    example, started, precision = {"input_ids": rows[:2, :16]}, time.process_time(), tool.removesuffix(", no data")
    data = [{"input_ids": x} for x in rows.split(8)] if precision == tool else None
    graph = fq.capture(model, example) if tool == "float" else fq.quantize(model, example, data, precision)
    costs = f"{time.process_time() - started:.0f}", _peak()
    fq.export_onnx(graph, example, path, kv_cache=True)
    return *costs, f"{time.process_time() - started:.0f}", _peak()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--settings", nargs="+", default=["w4g32", "w4g32, no data", "w8a8"])
    parser.add_argument("--tokens", type=int, default=8192, help="to quantize on")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files, so that they are made only once")
    options = parser.parse_args()
    rows = token_rows(options.model, HELD_OUT + options.tokens // LENGTH, LENGTH)
    with tempfile.TemporaryDirectory() as scratch:
        paths = {tool: Path(options.keep or scratch, f"{tool}.onnx") for tool in ("float", *RIVALS, *options.settings)}
        costs = dict.fromkeys(paths, ())
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for tool in (tool for tool, path in paths.items() if not path.exists()):
                costs[tool] = pool.submit(_write, tool, options.model, rows[HELD_OUT:], paths[tool]).result()
        _compare(options.model, paths, rows[:HELD_OUT], costs)


def _compare(name: str, paths: dict[str, Path], rows: torch.Tensor, costs: dict[str, tuple[str, ...]]) -> None:
    runs = {tool: opened(path) for tool, path in paths.items()}
    ports = onnxruntime.InferenceSession(paths["float"]).get_inputs()[3:]

    def inputs(ids: torch.Tensor, cached: int = 0) -> list[torch.Tensor]:
        positions = torch.arange(cached + ids.shape[1])[None]
        past = (torch.zeros(1, port.shape[1], cached, port.shape[3]) for port in ports)
        return [ids, torch.ones_like(positions), positions[:, cached:], *past]

    errors = dict.fromkeys(runs, 0.0)
    for prompt in map(inputs, rows.split(1)):
        exact = runs["float"](prompt)[0]
        errors = {tool: errors[tool] + float(kl(exact, run(prompt)[0])) / len(rows) for tool, run in runs.items()}
    cases = [(inputs(rows[:1, :1], CACHED), 50), (inputs(rows[:1, :CACHED]), 7)]
    times = [in_turns({tool: partial(run, x) for tool, run in runs.items()}, rounds) for x, rounds in cases]
    table = []
    for tool, path in paths.items():
        shares = (f"{each[tool] / each['float']:.3f}" for each in times)
        table.append((tool, f"{errors[tool]:.3g}", f"{path.stat().st_size / 1e6:.0f}", *shares, *costs[tool]))
    headers = (name, "KL", "MB", "a token", "a prompt", "CPU seconds", "peak GB", "with export", "peak GB")
    print(tabulate([(*row, *[""] * (9 - len(row))) for row in table], headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
