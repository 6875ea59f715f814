"""A wholly int8 `.tflite`, for LiteRT and for the compilers of NPUs."""

from pathlib import Path

import torch

from fxquant.errors import ConfigError
from fxquant.export import Draft, ExportJob, Runtime
from fxquant.export.job import Run
from fxquant.export.runtime import InputShapes
from fxquant.runtimes.litert import check, run
from fxquant.runtimes.litert.translation import Translation
from fxquant.targets import target_of


class LiteRT(Runtime):
    """The options are those of `export_litert`. `load` takes and returns floats in torch's layout with any of them."""

    suffix = ".tflite"
    package = "ai_edge_litert"
    extra = "litert"

    def __init__(self, io_dtype: torch.dtype = torch.float32, channels_last: bool = True) -> None:
        if io_dtype not in (torch.float32, torch.int8):
            raise ConfigError(f"io_dtype must be torch.float32 or torch.int8, not {io_dtype!r}")
        self.io_dtype = io_dtype
        self.channels_last = channels_last

    @torch.no_grad()
    def produce(self, job: ExportJob, path: Path, verify: bool) -> None:
        """The check names the op by itself."""
        self.write_and_check(job, path, verify)

    def write(self, job: ExportJob, path: Path) -> check.Written:
        if job.has_python:
            raise job.refusal("LiteRT runs only graphs")
        lowered = job.lowered()
        translation = Translation(lowered, job.example, self.io_dtype == torch.int8, self.channels_last)
        inputs = dict(zip(job.interface.names, translation.inputs, strict=True))
        outputs = dict(zip(job.output_names, translation.outputs, strict=True))
        path.write_bytes(translation.file.to_bytes(inputs, outputs))
        return check.Written(lowered, translation, self.channels_last)

    def load(self, path: Path) -> Run:
        return check.load(path.read_bytes(), check.XNNPACK, self.channels_last)

    def load_with_threads(self, path: Path, threads: int) -> Run:
        return check.load(path.read_bytes(), check.XNNPACK, self.channels_last, threads=threads)

    def check(self, draft: Draft) -> str | None:
        problem = check.find_problem(draft)
        target = target_of(draft.job.model)
        if problem and target.runtime != "litert":
            return f"{problem}\nThe student was made for the target '{target.name}'. Quantize with target='litert'."
        return problem

    def input_shapes(self, path: Path) -> InputShapes:
        return run.input_shapes(path, self.channels_last)


RUNTIME = LiteRT()
