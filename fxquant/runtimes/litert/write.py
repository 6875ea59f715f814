"""A `.tflite` on integers, for LiteRT and for the compilers of NPUs."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxquant.errors import ConfigError
from fxquant.export import Draft, ExportJob, Runtime
from fxquant.export.job import Run, require_captured
from fxquant.export.metadata import metadata_of
from fxquant.export.runtime import InputShapes
from fxquant.graph.info import info_of
from fxquant.integrations.ultralytics.files import predictor_metadata
from fxquant.runtimes.litert import check, run
from fxquant.runtimes.litert.dialect import Dialect
from fxquant.runtimes.litert.flatbuffer import File
from fxquant.runtimes.litert.metadata import read_entries, with_associated_file
from fxquant.runtimes.litert.translation import Translation
from fxquant.targets import target_of

_log = logging.getLogger("fxquant")


class LiteRT(Runtime):
    """The options are those of `export_litert`. `load` takes and returns floats in torch's layout with any of them."""

    suffix = ".tflite"
    package = "ai_edge_litert"
    extra = "litert"
    normalizes_boxes = True
    sets_of_kernels: tuple[str, ...] = tuple(check.RESOLVERS)
    """A file is verified with each, and `load` takes the first."""

    def __init__(
        self, io_dtype: torch.dtype = torch.float32, channels_last: bool = True, all_integer: bool | None = None
    ) -> None:
        if io_dtype not in (torch.float32, torch.int8, torch.int16):
            raise ConfigError(f"io_dtype must be torch.float32, torch.int8 or torch.int16, not {io_dtype!r}")
        if all_integer not in (None, True, False):
            raise ConfigError(f"all_integer must be True, False or None, not {all_integer!r}")
        self.io_dtype = io_dtype
        self.channels_last = channels_last
        self.all_integer = all_integer

    def dialect(self, job: ExportJob) -> Dialect:
        """XNNPACK has no int16. So on a CPU, the 16 bits that a repair added run several times faster in float."""
        if self.all_integer is not None:
            return Dialect(wide_in_float=not self.all_integer)
        was_widened = any(precision.endswith("a16") for _, precision, _ in info_of(job.model).repairs)
        if was_widened and self.io_dtype != torch.float32:
            _log.warning(
                "export: the parts that the repair gave 16 bits are written as int16, "
                "which suits an NPU but is very slow on a CPU. "
                "Pass all_integer=False for a CPU, or all_integer=True to silence this warning"
            )
        return Dialect(wide_in_float=was_widened and self.io_dtype == torch.float32)

    def for_student(self, student: Any) -> "LiteRT":
        """TFLite Micro's files have the same suffix and options, so the student's target tells which is meant."""
        if target_of(require_captured(student)).runtime != "litert-micro":
            return self
        from fxquant.runtimes.litert_micro.write import LiteRTMicro

        return LiteRTMicro(self.io_dtype, self.channels_last, self.all_integer)

    def export(
        self, student: fx.GraphModule, example_inputs: Any, path: str | os.PathLike[str], **options: Any
    ) -> Path:
        return Runtime.export(self.for_student(student), student, example_inputs, path, **options)

    @torch.no_grad()
    def produce(self, job: ExportJob, path: Path, verify: bool) -> None:
        """The check names the op by itself."""
        self.write_and_check(job, path, verify)

    def write(self, job: ExportJob, path: Path) -> check.Written:
        if job.has_python:
            raise job.refusal("LiteRT runs only graphs")
        lowered = job.lowered()
        io_type = str(self.io_dtype).removeprefix("torch.")
        translation = Translation(lowered, job.example, io_type, self.channels_last, self.dialect(job))
        inputs = dict(zip(job.interface.names, translation.inputs, strict=True))
        outputs = dict(zip(job.output_names, translation.outputs, strict=True))
        translation.file.metadata |= {key: text.encode() for key, text in self._texts(job, translation).items()}
        content = self.finished(translation.file, inputs, outputs)
        path.write_bytes(with_associated_file(content, predictor_metadata(job)))
        return check.Written(lowered, translation, self.channels_last)

    def _texts(self, job: ExportJob, translation: Translation) -> dict[str, str]:
        dtypes = [translation.file.tensors[index].dtype for index in translation.inputs]
        texts = metadata_of(job, channels_last=self.channels_last, dtype=dtypes[0] if dtypes else None)
        if translation.unturned:
            texts[run.UNTURNED] = json.dumps(translation.unturned)
        return texts

    def finished(self, file: File, inputs: dict[str, int], outputs: dict[str, int]) -> bytes:
        return file.to_bytes(inputs, outputs)

    def metadata(self, path: Path) -> dict[str, str]:
        return read_entries(path)

    def remarks(self, path: Path) -> list[str]:
        size = run.metadata_of(path.read_bytes(), run.ARENA)
        return [] if size is None else [f"{path.name} needs a tensor arena of {int(size):,} bytes"]

    def load(self, path: Path) -> Run:
        return check.load(path.read_bytes(), self.sets_of_kernels[0], self.channels_last)

    def load_with_threads(self, path: Path, threads: int) -> Run:
        return check.load(path.read_bytes(), self.sets_of_kernels[0], self.channels_last, threads=threads)

    def check(self, draft: Draft) -> str | None:
        problem = check.find_problem(draft, self.sets_of_kernels)
        target = target_of(draft.job.model)
        if problem and target.runtime not in ("litert", "litert-micro"):
            return f"{problem}\nThe student was made for the target '{target.name}'. Quantize with target='litert'."
        return problem

    def input_shapes(self, path: Path) -> InputShapes:
        return run.input_shapes(path, self.channels_last)


RUNTIME = LiteRT()
