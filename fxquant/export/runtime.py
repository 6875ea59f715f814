"""The one interface by which a file is written, loaded, run and checked."""

import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from fxquant.errors import ConfigError, ExportError
from fxquant.export.checking import Draft, Finding, checked_verdict
from fxquant.export.deployed import Deployed, deployed
from fxquant.export.faults import naming_the_op
from fxquant.export.interface import FreeDims
from fxquant.export.job import ExportJob, Run
from fxquant.export.refusals import Unverified
from fxquant.files import staged
from fxquant.graph.state import isolated

InputShapes = dict[str, list[int | None]]
"""The shape of each input of a file, by name. None is a dynamic size."""


class Runtime(ABC):
    """Writes, loads and checks the files of one runtime. A subclass defines `write` and `load`.

    Attributes:
        suffix: the suffix of its files, such as `".onnx"`.
        takes_dynamic_shapes: whether a file takes other sizes than the example's. It is then verified at other sizes.
        package: the module that it needs, if users may not have it.
        extra: fxquant's extra that installs the package.
    """

    suffix = ""
    takes_dynamic_shapes = False
    package: str | None = None
    extra: str | None = None
    needs_bounds = False
    """Whether a file takes a dynamic size only up to the `max` of its `FreeDim`. Otherwise that is ignored."""
    keeps_branches = False
    """Whether a file holds every branch of an opaque module, so that such a module forces no check."""
    holds_text_models = False
    """Whether the command writes and runs text models in this kind of file."""
    holds_kv_cache = False
    """Whether the command writes a causal language model, with its KV cache, in this kind of file."""
    runs_at_real_speed = False
    """Whether `load` runs a file as it will be deployed, and not in an emulator, so that its time can be measured."""
    runs_natively = True
    """Whether `load` runs a file in the runtime itself, and not in an emulator or in another runtime."""
    raises_at_unpromised_sizes = False
    """Whether a file raises an error at sizes that `torch.export` does not guarantee."""
    normalizes_boxes = False
    """Whether a YOLO's file gives coordinates as shares of the picture's size, since its predictor expects those."""
    scales_frames_on_integers = False
    """Whether a depthwise conv on the pixels is quicker than float ops, where a file must normalize its frames."""
    declines_with: str | None = None
    """The words by which the runtime declines a file or a size. `check_export` counts that as a refusal."""

    @property
    def name(self) -> str:
        """The runtime's name in messages. The default is the name of the class."""
        return type(self).__name__

    @abstractmethod
    def write(self, job: ExportJob, path: Path) -> Any:
        """Write the file, or raise `job.refusal(...)`. Any result reaches `check` as `draft.notes`.

        After a failed check it is called again with beginnings of the graph, to find the first op that differs.
        """

    @abstractmethod
    def load(self, path: Path) -> Run:
        """A function from a list of input tensors to the outputs, as tensors or arrays, that reads only the file."""

    def load_with_threads(self, path: Path, threads: int) -> Run:
        """As `load`, on that many CPU threads, so that several runtimes can be timed alike."""
        return self.load(path)

    def check(self, draft: Draft) -> str | None:
        """Why the file is wrong, or None. By default the loaded file must give the student's results."""
        return draft.find_problem(self.name, self.load)

    def input_shapes(self, path: Path) -> InputShapes:
        """The shape of each input as `load` takes it, by name. The result is empty if the file does not say."""
        return {}

    def metadata(self, path: Path) -> dict[str, str]:
        """The texts that `write` took from `metadata_of(job)` and stored in the file."""
        return {}

    def remarks(self, path: Path) -> list[str]:
        """Lines for the command's report on a written file. Reports are passed on, so a line names no folder."""
        return []

    def as_stored(self, x: Tensor) -> Tensor:
        """An input or an output, with the type and layout that it has in the file."""
        return x

    @property
    def has_dynamic_batch(self) -> bool:
        """Whether a file's batch is dynamic without being named in `free_dims`."""
        return self.takes_dynamic_shapes

    @property
    def is_installed(self) -> bool:
        """Whether `package` can be imported."""
        return self.package is None or importlib.util.find_spec(self.package) is not None

    @property
    def install_command(self) -> str:
        """The pip command that installs `package`, for messages."""
        return f'pip install "fxquant[{self.extra}]"' if self.extra else f"pip install {self.package}"

    def require_package(self) -> None:
        """Raise an `ExportError` if `package` is missing. It is called before anything is written."""
        if not self.is_installed:
            raise ExportError(f"a file for {self.name} needs: {self.install_command}")

    def export(
        self,
        student: fx.GraphModule,
        example_inputs: Any,
        path: str | os.PathLike[str],
        *,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        free_dims: FreeDims | None = None,
        free_batch: bool = True,
        verify: bool = True,
    ) -> Path:
        """Write the file, check it, and only then move it into place. The options are those of `export_onnx`."""
        self.require_package()
        if free_dims and not self.takes_dynamic_shapes:
            raise ConfigError(f"a file for {self.name} takes only the example's sizes; leave free_dims out")
        with self.staged(path) as draft_path, isolated(seed=0):
            final = deployed(Deployed(student, example_inputs, free_dims, free_batch), self)
            job = ExportJob(
                final.student,
                final.example,
                input_names=input_names,
                output_names=output_names,
                free_dims=final.free_dims,
                free_batch=final.free_batch and self.has_dynamic_batch,
                as_stored=self.as_stored,
            )
            if not self.needs_bounds:
                job.interface.bounds.clear()
            self.produce(job, draft_path, verify)
        return Path(path)

    def staged(self, path: str | os.PathLike[str]) -> AbstractContextManager[Path]:
        """A context that gives a temporary path, and moves that file to `path` unless an error is raised."""
        return staged(path)

    def produce(self, job: ExportJob, path: Path, verify: bool) -> Any:
        """Write and check. If the check fails, shorter and shorter graphs are written, to name the op."""
        with naming_the_op(job, lambda part: self.write_and_check(part, path, verify=True)):
            self.write_and_check(job, path, verify)

    def write_and_check(self, job: ExportJob, path: Path, verify: bool) -> None:
        """Call `write`, and then `check` if `verify` is set or the model takes decisions in Python."""
        notes = self.write(job, path)
        if not path.is_file():
            raise ExportError(f"{self.name}.write must make a file at the path that it is given")
        may_freeze_a_branch = job.has_python and not self.keeps_branches  # Only a check would show that.
        if verify or may_freeze_a_branch:
            self.require_right(Draft(job, path, notes))

    def require_right(self, draft: Draft) -> None:
        """Call `check`, and raise an `ExportError` if it finds a problem."""
        problem = checked_verdict(self.check(draft), f"{self.name}.check")
        # The last comparison counts even if `check` forgot to return its result.
        last = draft.findings[-1] if draft.findings else Finding(None)
        if problem or last.problem:
            raise Unverified(problem or last.problem) from last.cause

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        """Copies of a student share their runtime, which may hold a library or a device that cannot be copied."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
