"""`export_litert` beside `ai-edge-quantizer` and the float file, at batch 1 on one thread.

The float file, from which the rival starts, needs `pip install litert-torch`.
"""

import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tabulate import tabulate
from torch import Tensor

import fxquant as fq
from benchmarks.device_runs import MODELS, Trial, parser_of
from benchmarks.measures import in_turns

DEIT = "deit_tiny_patch16_224.fb_in1k"


class Loaded:
    """A file with one NHWC input and one output, of floats or of int8."""

    def __init__(self, path: Path, kernels: OpResolverType = OpResolverType.AUTO) -> None:
        self.interpreter = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=kernels)
        self.interpreter.allocate_tensors()

    def __call__(self, photo: Tensor) -> Tensor:
        (source,), (result,) = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        x, (scale, zero_point) = photo.permute(0, 2, 3, 1).numpy(), source["quantization"]
        x = np.clip(np.round(x / scale) + zero_point, -128, 127) if scale else x
        self.interpreter.set_tensor(source["index"], np.ascontiguousarray(x, source["dtype"]))
        self.interpreter.invoke()
        y, (scale, zero_point) = self.interpreter.get_tensor(result["index"]), result["quantization"]
        return (torch.from_numpy(y).float() - zero_point) * (scale or 1)


def left_on_cpu(path: Path) -> int:
    """The operators that Vela cannot put on an Ethos-U55."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--accelerator-config", "ethos-u55-256", "--output-dir", folder]
        command = [sys.executable, "-m", "ethosu.vela", str(path), *options]
        (count,) = re.findall(r"CPU operators = (\d+)", subprocess.check_output(command, text=True))
    return int(count)


def _in_float(trial: Trial, path: Path) -> None:
    import litert_torch

    model = litert_torch.to_channel_last_io(trial.teacher, args=[0]).eval()
    litert_torch.convert(model, (trial.example.permute(0, 2, 3, 1).contiguous(),)).export(str(path))


def _with_rival(trial: Trial, path: Path) -> None:
    from ai_edge_quantizer import quantizer, recipe

    rival = quantizer.Quantizer(str(trial.folder / "float.tflite"), recipe.static_wi8_ai8())
    photos = torch.cat(trial.data).permute(0, 2, 3, 1).contiguous().split(1)
    ranges = rival.calibrate({"serving_default": [{"args_0": photo.numpy()} for photo in photos]}, num_threads=1)
    rival.quantize(ranges).export_model(str(path))


def rows_of(trial: Trial, with_rival: bool) -> list[list[str]]:
    writers = {
        "float": partial(_in_float, trial),
        "ai-edge-quantizer": partial(_with_rival, trial),
        "fxquant": lambda path: fq.export_litert(trial.student("litert"), trial.example, path),
        "fxquant, int8 edges": lambda path: fq.export_litert(
            trial.student("litert"), trial.example, path, io_dtype=torch.int8
        ),
    }
    if not with_rival:
        del writers["ai-edge-quantizer"]
    paths = {name: trial.file(f"{name}.tflite", write) for name, write in writers.items()}
    runs = {name: Loaded(path) for name, path in paths.items()}
    for run in runs.values():
        run(trial.example)
    times = in_turns({name: run.interpreter.invoke for name, run in runs.items()}, 60)
    rows = []
    for name, path in list(paths.items())[1:]:
        built_in = Loaded(path, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)  # slow, so for our files alone
        scores = [f"{trial.kl(runs[name]):.4f}", f"{trial.kl(built_in):.4f}" if name.startswith("fxquant") else ""]
        sizes = [f"{path.stat().st_size / 1e6:.2f}", f"{times[name] / times['float']:.3f}"]
        off_the_npu = "" if name == "fxquant" else str(left_on_cpu(path))  # That file is for a CPU.
        rows.append([trial.name, name, *scores, *sizes, off_the_npu])
    return rows


def main() -> None:
    parser = parser_of(__doc__, scored=100)
    parser.set_defaults(models=[*MODELS, DEIT])
    parser.add_argument("--no-rival", action="store_true", help="leave ai-edge-quantizer out")
    options = parser.parse_args()
    rows = [row for name in options.models for row in rows_of(Trial(name, options), not options.no_rival)]
    headers = ["Model", "Flow", "KL", "KL, built-in kernels", "MB", "Time / float", "Off the NPU"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
