"""fxquant beside ONNX Runtime's quantizer and NNCF, on the same images. All figures come from the exported files."""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

import fxquant
from benchmarks import cell

MODELS = [
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv2_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
]
CACHE = Path("build/bench")
HEADERS = ["tool", "KL (95% interval)", "agreement", "top-1", "latency", "size", "time", "memory (GB)"]


def cached_path(model: str, tool: str, images: Path) -> Path:
    """Named after all that the result depends on."""
    files = [Path(cell.__file__), *cell.image_paths(images / "calib"), *cell.image_paths(images / "val")]
    files += [] if tool in cell.RIVALS else sorted(Path(fxquant.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(" ".join(map(version, ("torch", "onnxruntime", "nncf", "timm"))).encode())
    for file in files:
        digest.update(file.read_bytes())
    return CACHE / f"{model}-{tool}-{digest.hexdigest()[:12]}.onnx"


def run_cell(model: str, tool: str, images: Path) -> Path | None:
    path = cached_path(model, tool, images)
    if not path.with_suffix(".json").exists():
        print(f"running {tool} on {model}", file=sys.stderr, flush=True)
        arguments = [model, tool, images, cached_path(model, "float", images), path]
        quiet = os.environ | {"NNCF_CI": "1", "CI": "true"}  # no telemetry
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.cell", *arguments], env=quiet, capture_output=True, text=True
        )
        if done.returncode:
            print(f"{tool} failed on {model}: {done.stderr.strip().splitlines()[-1:]}", flush=True)
            return None
    return path


def latencies(paths: list[Path]) -> list[float]:
    """Median seconds at batch 1 on one thread, taken in turns."""
    sessions, feed = [cell.open_session(path) for path in paths], {"x": torch.randn(1, 3, 224, 224).numpy()}
    times: list[list[float]] = [[] for _ in sessions]
    for _ in range(50):
        for session, own in zip(sessions, times, strict=True):
            session.run(None, feed)  # the others have just emptied the cache
            started = time.perf_counter()
            session.run(None, feed)
            own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]


def log_probabilities(path: Path, suffix: str = ".npy") -> Tensor:
    return torch.from_numpy(np.load(path.with_suffix(suffix))).double().log_softmax(1)


def divergences(exact: Tensor, other: Tensor) -> Tensor:
    return (exact.exp() * (exact - other)).sum(1)


def with_interval(values: Tensor) -> str:
    draws = torch.randint(len(values), (2000, len(values)), generator=torch.Generator().manual_seed(0))
    low, high = np.quantile(values[draws].mean(1), [0.025, 0.975])
    return f"{values.mean():.4f} ({low:.4f} to {high:.4f})"


def table(paths: dict[str, Path], images: Path) -> str:
    """Latency and size are shares of the float file's, and time counts float passes over the calibration images."""
    prefixes = [path.name.partition("_")[0] for path in cell.image_paths(images / "val")]
    labels = torch.tensor([int(prefix) for prefix in prefixes]) if all(map(str.isdigit, prefixes)) else None
    costs = {tool: json.loads(path.with_suffix(".json").read_text()) for tool, path in paths.items()}
    times, exact = dict(zip(paths, latencies(list(paths.values())), strict=True)), log_probabilities(paths["float"])
    rows, notes = [], [f"float: {1000 * times['float']:.1f} ms, one pass {costs['float']['seconds']:.1f} s"]
    for tool, path in paths.items():
        found = log_probabilities(path)
        agreement = (found.argmax(1) == exact.argmax(1)).double().mean()
        top1 = "" if labels is None else f"{(found.argmax(1) == labels).double().mean():.1%}"
        shares = times[tool] / times["float"], path.stat().st_size / paths["float"].stat().st_size
        cost = f"{costs[tool]['seconds'] / costs['float']['seconds']:.1f}", f"{costs[tool]['peak'] / 1e9:.1f}"
        row = [with_interval(divergences(exact, found)), f"{agreement:.1%}", top1, *(f"{x:.2f}" for x in shares), *cost]
        rows.append([tool, *row] if tool != "float" else [tool, "", "", top1])
        if tool not in cell.RIVALS:
            gap = divergences(log_probabilities(path, ".student.npy"), found).mean()
            notes.append(f"{tool}: KL of the file from the student {gap:.1e}")
    return "\n\n".join([tabulate(rows, HEADERS, "github", disable_numparse=True), "; ".join(notes)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder with calib/ and val/")
    parser.add_argument("--models", nargs="+", default=MODELS, help="timm names")
    parser.add_argument("--settings", nargs="*", default=["w8a8-fast"], help="fxquant's, as <precision>-<effort>")
    options = parser.parse_args()
    if not all((options.images / part).is_dir() for part in ("calib", "val")):
        sys.exit(f"{options.images} must hold the folders calib/ and val/")
    CACHE.mkdir(parents=True, exist_ok=True)
    for model in options.models:
        if run_cell(model, "float", options.images):
            tools = [*cell.RIVALS, *(f"fxquant-{setting}" for setting in options.settings)]
            paths = {tool: path for tool in tools if (path := run_cell(model, tool, options.images))}
            print(f"\n### {model}\n\n{table(paths, options.images)}", flush=True)


if __name__ == "__main__":
    main()
