"""The `Runtime` that all readers of ONNX extend. It tries one way to write the file after another."""

import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.errors import ConfigError, ExportError
from fxquant.export.checking import Draft
from fxquant.export.faults import naming_the_op
from fxquant.export.job import ExportJob
from fxquant.export.metadata import metadata_of
from fxquant.export.onnx.saving import save, staged_model
from fxquant.export.onnx.writing import Attempt, Dialect, WrittenModel, build
from fxquant.export.refusals import NO_SUCH_OPERATOR, TiedToSizes, places_in, users_line
from fxquant.export.runtime import InputShapes, Runtime
from fxquant.integrations.torchvision.detectors import has_detector
from fxquant.integrations.ultralytics.files import predictor_metadata
from fxquant.tracing.source_lines import warn

_THROUGH_EXPORT = (Attempt(), Attempt(may_round_float_inputs=False))
_THROUGH_OLDER_EXPORTER = (
    Attempt(uses_older_exporter=True),
    Attempt(uses_older_exporter=True, may_round_float_inputs=False),
)


@dataclass(frozen=True)
class _Failure:
    attempt: Attempt
    error: ExportError
    rounded_float_inputs: bool = False

    def rules_out(self, later: Attempt) -> bool:
        if isinstance(self.error, TiedToSizes):
            return True
        # Float kernels mend only a file that was written with the rounding ones.
        return not later.may_round_float_inputs and not self.rounded_float_inputs


class OnnxReader(Runtime):
    """A subclass defines `load`, and may set a `dialect` and a `check` of its own."""

    suffix = ".onnx"
    takes_dynamic_shapes = True
    holds_text_models = True
    holds_kv_cache = True
    dialect = Dialect()

    def in_float16(self) -> "OnnxReader":
        """The same reader, for a file that computes in float16 what stays unquantized."""
        raise ConfigError(f"float16=True is for a GPU's target, and a file for {self.name} would gain nothing by it")

    def write(self, job: ExportJob, path: Path) -> None:
        _save_with_metadata(build(job, self.dialect, Attempt()).model, job, path)

    def metadata(self, path: Path) -> dict[str, str]:
        return dict(ir.load(path, "protobuf").metadata_props)

    def input_shapes(self, path: Path) -> InputShapes:
        shapes: InputShapes = {}
        for value in ir.load(path, "protobuf").graph.inputs:
            shapes[str(value.name)] = [size if isinstance(size, int) else None for size in value.shape or ()]
        return shapes

    def as_stored(self, x: Tensor) -> Tensor:
        """NumPy has no bfloat16, and so most callers of a runtime have none."""
        return x.float() if x.dtype == torch.bfloat16 else x

    def staged(self, path: str | os.PathLike[str]) -> AbstractContextManager[Path]:
        return staged_model(path)

    def produce(self, job: ExportJob, path: Path, verify: bool) -> ir.Model:
        attempts: tuple[Attempt, ...] = _THROUGH_EXPORT + _THROUGH_OLDER_EXPORTER
        if has_detector(job.model):
            with torch.no_grad():  # An R-CNN keeps the strides that it works out on its first call, as the file will.
                job.example.on(job.model)
            job = job.with_intermediates()
            attempts = _THROUGH_OLDER_EXPORTER

        failures: list[_Failure] = []
        for attempt in attempts:
            if failures and failures[-1].rules_out(attempt):
                continue
            result = self._try(attempt, job, path, verify)
            if isinstance(result, _Failure):
                failures.append(result)
                continue
            if not attempt.may_round_float_inputs:
                warn(f"the file has slower float kernels, since with integer ones {failures[-1].error}")
            return result

        # The older exporter's errors say less, so they are reported only where it was the one way.
        *_, reported = [each for each in failures if not each.attempt.uses_older_exporter] or failures
        if reported.attempt.uses_older_exporter:
            raise reported.error
        with naming_the_op(job, lambda part: self._require(reported.attempt, part, path)):
            raise reported.error

    def _require(self, attempt: Attempt, job: ExportJob, path: Path) -> None:
        result = self._try(attempt, job, path, verify=True)
        if isinstance(result, _Failure):
            raise result.error

    def _try(self, attempt: Attempt, job: ExportJob, path: Path, verify: bool) -> ir.Model | _Failure:
        try:
            written = build(job, self.dialect, attempt)
        except ExportError as error:
            return _Failure(attempt, error)
        _save_with_metadata(written.model, job, path)
        # Nothing else would show that a branch was frozen, or that a kernel rounds too coarsely.
        if verify or attempt.uses_older_exporter or job.has_python or written.rounds_float_inputs:
            try:
                self.require_right(Draft(job, path, rounds_float_inputs=written.rounds_float_inputs))
            except ExportError as error:
                if written.rounds_float_inputs:
                    return _Failure(attempt, error, rounded_float_inputs=True)
                return _Failure(attempt, _with_users_line(error, written))
        if job.intermediates.names:
            job.intermediates.remove_from(written.model)
            save(written.model, path)
        return written.model


def _save_with_metadata(model: ir.Model, job: ExportJob, path: Path) -> None:
    """Ultralytics reads each of its entries as a Python literal."""
    model.metadata_props.update(metadata_of(job))
    model.metadata_props.update({key: str(value) for key, value in predictor_metadata(job).items()})
    save(model, path)


def _with_users_line(error: ExportError, written: WrittenModel) -> ExportError:
    """A runtime that rejects a node names it, and the exporter has noted where that node came from."""
    named = [word for word in re.findall(r"\w+", error.args[0]) if word in written.stack_traces]
    line = users_line(written.lowered, places_in(written.stack_traces[named[0]])) if named else None
    if line is None:
        return error
    explained = ExportError(f"{error.args[0]}\nThat node is from {line}. {NO_SUCH_OPERATOR}.")
    explained.__cause__ = error
    return explained
