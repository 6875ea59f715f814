"""Quantizes one model for several targets, and times and scores the file of each."""

import inspect
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.accuracy.file_judge import FLATTERED, Verdict, verdict_of
from fxquant.accuracy.judge import Judgement
from fxquant.accuracy.result import least_db
from fxquant.accuracy.scoring import check_bound
from fxquant.accuracy.tables import ENOUGH_SAMPLES
from fxquant.choosing.baselines import times_beside_float
from fxquant.choosing.candidates import Targets, takes_channels_last, targets_to_compare, why_not_timed
from fxquant.choosing.folder import (
    bytes_of,
    file_name_of,
    free_path,
    remove,
    replacing_nothing,
    without_duplicate,
    writable_folder,
)
from fxquant.choosing.result import TargetComparison, TargetRow, indented
from fxquant.choosing.scoring import Scorer, require_fitting_data
from fxquant.errors import ConfigError, DataError, Error, ExportError, nearest, summary
from fxquant.export import Runtime
from fxquant.export.deployed import as_files_take
from fxquant.export.interface import FreeDims, Interface
from fxquant.export.job import in_float32
from fxquant.graph.calls import Call
from fxquant.graph.copying import clone
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.preprocessing import Preprocessing, is_frames
from fxquant.graph.state import isolated, require_module
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.passes import Pipeline
from fxquant.passes.describe import Labels
from fxquant.patterns.rules import as_rules, module_types
from fxquant.running.batches import Batches
from fxquant.running.progress import progress
from fxquant.runtimes.catalog import runtime_for
from fxquant.runtimes.timing import Timer, file_timer
from fxquant.targets import Target
from fxquant.tracing.prepare import working_copy
from fxquant.tracing.source_lines import warn
from fxquant.workflow import as_passes, capture_for, describing, model_like, recipe, recipe_for, scored_on

_ROUNDS = 12  # Files may differ by a few percent, and these rounds are cheap beside quantizing.


def compare_targets(
    model: nn.Module,
    example_inputs: Any,
    data: Any,
    folder: str | os.PathLike[str],
    *,
    targets: Targets = None,
    threads: int = 1,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    free_dims: FreeDims | None = None,
    free_batch: bool | None = None,
    trainable: bool = False,
    preprocess: Preprocessing | bool | None = None,
    labels: Labels | None = None,
    **options: Any,
) -> TargetComparison:
    """Quantize for each runtime that is installed, then time and score each file on this machine.

    The result is a list of rows, fastest first, which prints as a table. Its `best` is the fastest good file, and its
    `left_out` says why a target has no file. If no target has a file, an error is raised.

    Args:
        model: the float model.
        example_inputs: as for `quantize`. The files are timed on it, so give it the batch size that you will deploy.
        data: as for `quantize`. It is read once, and the files are scored on samples that are held out of it.
        folder: gets a file for each target, such as `litert.tflite`. No file in it is replaced.
        targets: names or `Target`s. By default, all whose runtime runs on a CPU.
        threads: the CPU threads on which the files and the float model are timed.
        input_names: as for `export_onnx`.
        output_names: as for `export_onnx`.
        free_dims: as for `export_onnx`. A target whose files have fixed shapes is then left out.
        free_batch: whether the ONNX files take any batch size. OpenVINO is slower if any size is dynamic, so by default
            they do only where `free_dims` is given.
        trainable: as for `quantize`.
        preprocess: as for `quantize`.
        labels: as for `quantize`.
        **options: further options of `quantize`, which apply to every target.
    """
    chosen = targets_to_compare(targets)
    _check_arguments(data, threads, options)
    require_module(model)
    describe = describing(model, preprocess, labels)
    example = Call.of(example_inputs)
    if free_batch is None:
        free_batch = bool(free_dims)
    names = {"input_names": input_names, "output_names": output_names}
    export_options = names | {"free_dims": free_dims, "free_batch": free_batch}

    left_out = {target.name: reason for target in chosen if (reason := _why_left_out(target, free_dims))}
    chosen = [target for target in chosen if target.name not in left_out]
    if not chosen:
        raise ConfigError(_none_has_a_file(left_out))

    with Batches.opened(data, split=False) as batches, writable_folder(folder) as place, isolated(seed=0):
        options = _for_all_targets(options, model, batches)
        recipes = {target.name: _recipe_for(target, model, batches, options) for target in chosen}
        graph = describe.apply(capture_for(model, example, batches, module_types(options["rules"]), trainable))
        interface = Interface.of(graph, example, input_names, free_dims, free_batch=False)
        require_fitting_data(interface, graph, batches.as_given(graph, example))
        job = _Job(model, graph, batches, interface, place, threads, export_options)

        files: dict[str, _File] = {}
        errors: dict[str, Exception] = {}
        messages = _Warnings()
        for target in progress(chosen, "targets"):
            try:
                with messages.of(target.name):
                    files[target.name] = job.file_for(target, recipes[target.name])
            except DataError:  # No target could use such data.
                raise
            except Exception as error:
                errors[target.name] = error.with_traceback(None)  # Its frames would keep a whole student alive.

        left_out |= {name: _reason(error) for name, error in errors.items()}
        if not files:
            raise _error_for(list(errors.values()), left_out)
        result = job.comparison(files, left_out)
    messages.show()
    return result


def _check_arguments(data: Any, threads: int, options: dict[str, Any]) -> None:
    if data is None:
        raise DataError("compare_targets needs data, since it scores each file on samples that it holds out")
    if type(threads) is not int or threads < 1:
        raise ConfigError(f"threads must be a whole number above 0, not {threads!r}")
    known = {*inspect.signature(recipe).parameters, *inspect.signature(compare_targets).parameters} - {"target"}
    for name in options.keys() - known:
        raise ConfigError(f"compare_targets has no option {name!r}; {nearest(name, known)}")
    check_bound(options.get("evaluate"), options.get("max_drop"))


def _why_left_out(target: Target, free_dims: FreeDims | None) -> str | None:
    runtime = runtime_for(target)
    if free_dims and not runtime.takes_dynamic_shapes:
        return f"a file for {runtime.name} takes only the example's sizes, and free_dims asks for dynamic sizes"
    dims = [dim for axes in (free_dims or {}).values() for dim in axes.values()]
    if runtime.needs_bounds and not all(getattr(dim, "max", None) for dim in dims):
        return f"a file for {runtime.name} needs a `max` for each dynamic dimension"
    return why_not_timed(runtime)


def _for_all_targets(options: dict[str, Any], model: nn.Module, batches: Batches) -> dict[str, Any]:
    """Rules and passes may come from an iterator, and `evaluate` need score the model only once."""
    result = options | {"rules": as_rules(options.get("rules", ())), "passes": as_passes(options.get("passes"))}
    return result | {"evaluate": scored_on(model, options.get("evaluate"), batches.ranks)}


def _recipe_for(target: Target, model: nn.Module, batches: Batches, options: dict[str, Any]) -> Pipeline:
    if options.get("checkpoint"):
        options = options | {"checkpoint": Path(options["checkpoint"], file_name_of(target.name))}
    return recipe_for(model, batches, target=target, **options)


class _File(NamedTuple):
    path: Path
    runtime: Runtime
    judgement: Judgement
    timer: Timer


@dataclass
class _Job:
    """What all targets share."""

    model: nn.Module
    graph: Captured
    data: Batches
    interface: Interface
    folder: Path
    threads: int
    export_options: dict[str, Any]

    @cached_property
    def float_model(self) -> nn.Module:
        return copy_on_cpu(working_copy(model_like(self.graph, self.model))).float()

    @cached_property
    def scorer(self) -> Scorer:
        """It is made once the first student has read the data, so that the data is cut as `quantize` would cut it."""
        return Scorer(self.float_model, self.graph, self.data, self.interface)

    @property
    def _example_of_files(self) -> Call:
        return as_files_take(info_of(self.graph), self.interface.example)

    def file_for(self, target: Target, pipeline: Pipeline) -> _File:
        runtime, example = runtime_for(target), self.interface.example
        runtime.require_package()
        with isolated(seed=0):
            student = pipeline.apply(clone(self.graph))
        path = free_path(self.folder, target.name, runtime.suffix)
        with replacing_nothing(self.folder):
            runtime.export(student, example, path, **self.export_options)
        try:
            judgement = self.scorer.judgement(student, runtime, runtime.load_with_threads(path, self.threads))
            kept = without_duplicate(path, target.name, runtime.suffix)
            with torch.no_grad():
                timer = file_timer(runtime, runtime.load_with_threads(kept, self.threads), self._example_of_files)
        except BaseException:  # A file that has no row must not pass for a result.
            remove(path)
            raise
        return _File(kept, runtime, judgement, timer)

    def comparison(self, files: dict[str, _File], left_out: dict[str, str]) -> TargetComparison:
        example = in_float32(map_tensors(Tensor.cpu, self.interface.example))
        timers = {name: file.timer for name, file in files.items()}
        runtimes = [file.runtime for file in files.values()]
        times = times_beside_float(timers, runtimes, self.float_model, example, self.threads, _ROUNDS)
        rows = []
        for name, file in files.items():
            figures = times.of_files[name], least_db(file.judgement.outputs), bytes_of(file.path)
            rows.append(TargetRow(name, file.path, *figures, *self._verdict(file), self._input_shapes(file)))
        return TargetComparison(rows, times.of_float, left_out, self._method())

    def _verdict(self, file: _File) -> Verdict:
        verdict = verdict_of(file.judgement)
        if verdict.grade == "good" and not self.scorer.is_held_out:
            return Verdict("none", FLATTERED)
        return verdict

    def _input_shapes(self, file: _File) -> tuple[tuple[int, ...], ...]:
        tensors = tensors_in(self._example_of_files)
        if takes_channels_last(file.runtime):
            tensors = [x.movedim(1, -1) if x.dim() == 4 and not is_frames(x) else x for x in tensors]
        return tuple(tuple(x.shape) for x in tensors)

    def _method(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        samples = "1 sample" if self.scorer.samples == 1 else f"{self.scorer.samples} samples"
        relation = "not quantized on" if self.scorer.is_held_out else "quantized on"
        text = f"Timed with {threads}; scored on {samples} that the files were {relation}"
        if self.scorer.samples < ENOUGH_SAMPLES:
            text += ", so the scores are rough"
        if not self.export_options["free_batch"] and not self.export_options["free_dims"]:
            text += ". Each file takes only the shape shown"
        return text


class _Warnings:
    """Collects the warnings of each target. A warning that several targets share is shown once."""

    def __init__(self) -> None:
        self._targets: dict[tuple[str, type[Warning]], list[str]] = defaultdict(list)

    @contextmanager
    def of(self, target: str) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
        for key in dict.fromkeys((str(each.message), each.category) for each in caught):
            self._targets[key].append(target)

    def show(self) -> None:
        for (message, category), targets in self._targets.items():
            warn(f"for {', '.join(targets)}: {message}", category)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else summary(error)


def _error_for(errors: list[Exception], left_out: dict[str, str]) -> Exception:
    """An error that all targets share is not about any target, and keeps its type."""
    if len(set(map(str, errors))) == 1 and (len(errors) > 1 or len(left_out) == 1):
        return errors[0]
    return ExportError(_none_has_a_file(left_out))


def _none_has_a_file(left_out: dict[str, str]) -> str:
    return "\n".join(["no target has a file:", *(f"{name}: {indented(reason)}" for name, reason in left_out.items())])
