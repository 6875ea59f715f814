"""The time of one token in onnxruntime-genai: our folder, beside the file of genai's own builder.

`make bench-folders` puts genai on the path.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime_genai as genai
from tabulate import tabulate

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS = (64, 1024, 2048)
TIMED = 40
# Ours, too, gives 8 bits to the head and to some layers. With a shared embedding, the builder's file would not load.
WIDER = ("matmul_mixed_precision=last_matmul:int8,mixed_layers:int8", "shared_embeddings=false")


def folders(name: str, work: Path) -> dict[str, Path]:
    """A folder of an earlier run is used again. The weights' values do not change the time, so ours gets no data."""
    source = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    builder = ["onnxruntime_genai.models.builder", "-i", source, "-p", "int4", "-e", "cpu", "-c", str(work / "cache")]
    commands = {
        "builder": builder,
        "builder, with 8 bits": [*builder, "--extra_options", *WIDER],
        "ours": ["fxquant", "quantize", f"hf:{name}", "--precision", "w4g32"],
    }
    found = {label: work / "-".join(label.replace(",", "").split()) for label in commands}
    for label, folder in found.items():
        if not (folder / "genai_config.json").exists():
            subprocess.run([sys.executable, "-m", *commands[label], "-o", f"{folder}/"], check=True)
    return found


def generator_of(folder: Path) -> Any:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    model = genai.Model(config)
    options = genai.GeneratorParams(model)
    longest = LENGTHS[-1] + 2 * TIMED
    options.set_search_options(max_length=longest, min_length=longest, do_sample=False)
    return genai.Generator(model, options)


def token_seconds(generator: Any) -> float:
    started = time.process_time()
    generator.generate_next_token()
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=NAME)
    parser.add_argument("--work", type=Path, default=Path("build/bench/genai"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    found = folders(options.model, options.work)
    generators = {label: generator_of(folder) for label, folder in found.items()}
    rows = {label: [sum(x.stat().st_size for x in folder.rglob("*.onnx*")) / 1e6] for label, folder in found.items()}
    tokens = np.random.default_rng(0).integers(100, 10_000, LENGTHS[-1], np.int32)
    for length in LENGTHS:
        for generator in generators.values():
            generator.append_tokens(tokens[len(generator.get_sequence(0)) : length])
            generator.generate_next_token()
        # The files take turns, so that a busy moment of the machine slows them all.
        turns = [[token_seconds(generator) for generator in generators.values()] for _ in range(TIMED)]
        for row, seconds in zip(rows.values(), zip(*turns, strict=True), strict=True):
            row.append(1000 * statistics.median(seconds))
    header = ["file", "MB", *(f"ms after {length:,}" for length in LENGTHS)]
    print(tabulate([[label, *row] for label, row in rows.items()], header, tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
