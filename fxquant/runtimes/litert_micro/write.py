"""A `.tflite` that keeps to the operators of TFLite Micro, is verified in it, and records the size of its arena."""

import importlib.util
import logging
import os
from contextlib import suppress
from pathlib import Path

from fxquant.errors import ConfigError, ExportError, summary
from fxquant.export import ExportJob, isolation
from fxquant.export.refusals import whole_reason
from fxquant.runtimes.litert import check, run
from fxquant.runtimes.litert.dialect import Dialect
from fxquant.runtimes.litert.flatbuffer import File
from fxquant.runtimes.litert.write import LiteRT

_log = logging.getLogger("fxquant")

_DIALECT = Dialect(
    has_int64=False,
    prefers_int32_bias=False,  # Arm's optimized kernels, CMSIS-NN, take int64.
    most_concat_inputs=10,
    lacks=frozenset({"GELU", "EXP", "LOG", "SQRT", "TILE", "GATHER:bool", "GATHER:int16", "MIRROR_PAD:int16"}),
)
_SPARE_BYTES = (16, 512, 4096, 65_536)


class LiteRTMicro(LiteRT):
    package = "tflite_micro"
    extra = "litert-micro"
    runs_natively = False  # The build for a PC has only reference kernels, whose time tells nothing of a device's.
    sets_of_kernels = (check.MICRO,)

    @property
    def name(self) -> str:
        return check.MICRO

    @property
    def is_installed(self) -> bool:
        return super().is_installed and importlib.util.find_spec(str(LiteRT.package)) is not None

    def for_student(self, student: object) -> LiteRT:
        return self

    def dialect(self, job: ExportJob) -> Dialect:
        if self.all_integer is False:
            raise ConfigError("a file for TFLite Micro is all integer; leave all_integer out")
        return _DIALECT

    def finished(self, file: File, inputs: dict[str, int], outputs: dict[str, int]) -> bytes:
        """Measuring the arena runs the file, so an operator that TFLite Micro lacks is refused even without a check."""
        try:
            size = _measured_arena(file.to_bytes(inputs, outputs))
        except ExportError as error:
            raise ExportError(f"TFLite Micro cannot run {_culprit(file, str(error))}: {whole_reason(error)}") from error
        _log.info("export: TFLite Micro needs an arena of %d bytes", size)
        file.metadata[run.ARENA] = str(size).encode()
        return file.to_bytes(inputs, outputs)


def _measured_arena(content: bytes) -> int:
    """An arena that is a little too small can crash the runtime. The search then starts again with more room."""
    *hopeful, ample = _SPARE_BYTES
    for spare in hopeful:
        with suppress(isolation.Crash):
            return int(isolation.start(run.measure_arena, content, spare)())
    return int(isolation.start(run.measure_arena, content, ample)())


def _culprit(file: File, message: str) -> str:
    """The runtime gives the number of the operator that failed, and its result is named after the student's op."""
    number = run.failed_operator(message)
    if number is None:
        return "the file"
    return f"`{file.tensors[file.operators[number].output].name.rpartition(':')[0]}`"


def arena_bytes(path: str | os.PathLike[str]) -> int:
    """The bytes of tensor arena to give TFLite Micro's `MicroInterpreter` for a file of the target `"litert-micro"`.

    The export measured this size with the reference kernels on a 64-bit PC. Optimized kernels, such as CMSIS-NN's,
    may add scratch buffers.
    """
    try:
        size = run.metadata_of(Path(path).expanduser().read_bytes(), run.ARENA)
    except Exception as error:  # The flatbuffer's reader has no error type of its own.
        raise ConfigError(f"cannot read `{path}`: {summary(error)}") from error
    if size is None:
        raise ConfigError(f"`{path}` records no arena size; quantize with target='litert-micro' and export again")
    return int(size)


RUNTIME = LiteRTMicro()
