"""The time of one token in onnxruntime-genai: fxquant's folder, beside the files of genai's own builder."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench, Table
from benchmarks.tables.language import checkpoint

_LENGTHS = (64, 1024)
_TIMED = 40
# fxquant, too, gives 8 bits to the head and to some layers. With a shared embedding, the builder's file would not load.
_WIDER = ("--extra_options", "matmul_mixed_precision=last_matmul:int8,mixed_layers:int8", "shared_embeddings=false")


def by_genai_builder(folder: Path, source: Path, *options: str) -> None:
    builder = ["onnxruntime_genai.models.builder", "-i", source, "-p", "int4", "-e", "cpu", "-c", folder / "cache"]
    subprocess.run([sys.executable, "-m", *builder, "-o", folder / "out", *options], check=True)


def genai_folder(folder: Path, source: Path) -> None:
    """The weights' values do not change the time, so fxquant gets no data."""
    command = ["fxquant", "quantize", f"hf:{source}", "--precision", "w4g32", "-o", f"{folder}/out/"]
    subprocess.run([sys.executable, "-m", *command], check=True)


def _generator_of(folder: Path) -> Any:
    import onnxruntime_genai as runtime

    config = runtime.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    model = runtime.Model(config)
    options = runtime.GeneratorParams(model)
    longest = _LENGTHS[-1] + 2 * _TIMED
    options.set_search_options(max_length=longest, min_length=longest, do_sample=False)
    return runtime.Generator(model, options)


def _token_seconds(generator: Any) -> float:
    started = time.perf_counter()
    generator.generate_next_token()
    return time.perf_counter() - started


def time_tokens(_: Path, folders: dict[str, Path]) -> dict[str, list[float]]:
    generators = {label: _generator_of(folder) for label, folder in folders.items()}
    found: dict[str, list[float]] = {label: [] for label in folders}
    tokens = np.random.default_rng(0).integers(100, 10_000, _LENGTHS[-1], np.int32)
    for length in _LENGTHS:
        for generator in generators.values():
            generator.append_tokens(tokens[len(generator.get_sequence(0)) : length])
            generator.generate_next_token()
        turns = [[_token_seconds(generator) for generator in generators.values()] for _ in range(_TIMED)]
        for own, seconds in zip(found.values(), zip(*turns, strict=True), strict=True):
            own.append(statistics.median(seconds))
    return found


def genai(bench: Bench) -> Table:
    source, rival = checkpoint(bench), {"tool": "onnxruntime-genai", "needs": "genai"}
    results = {
        "builder, 4 bits throughout": bench.run(by_genai_builder, source, **rival),
        "builder, some layers in 8 bits": bench.run(by_genai_builder, source, *_WIDER, **rival),
        'fxquant, `"w4g32"`': bench.run(genai_folder, source),
    }
    folders = {label: result["folder"] / "out" for label, result in results.items()}
    times = bench.run(time_tokens, folders, alone=True, needs="genai")
    rows = [[label, *(f"{1000 * seconds:.1f}" for seconds in times[label])] for label in folders]
    return Table(["File", *(f"After {length:,} tokens" for length in _LENGTHS)], rows)
