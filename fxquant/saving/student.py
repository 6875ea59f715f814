"""`save` and `load`."""

import functools
import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import CheckpointError, Error, summary
from fxquant.export.metadata import metadata_of_student
from fxquant.graph.calls import Call
from fxquant.graph.examples import annotate_with_own_example, give_example
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, first_float, regions
from fxquant.graph.state import isolated, require_module, unwrap
from fxquant.graph.trees import map_tensors
from fxquant.integrations.peft.merging import has_adapters
from fxquant.integrations.transformers.fallback import PythonFallback, needs_fallback
from fxquant.patterns import Rule
from fxquant.patterns.rules import as_rules
from fxquant.saving import format1, format2, format4, format5, format6
from fxquant.saving.modules import ModuleReader, ModuleWriter
from fxquant.saving.probes import reliable_answers, require_answers
from fxquant.saving.rehearsal import rehearse_load
from fxquant.saving.user_code import UserCode
from fxquant.saving.values import Reader
from fxquant.tensor_files import read_description, read_tensors, write_tensors
from fxquant.tracing import capture
from fxquant.tracing.prepare import bake_weights, keeping_modules, working_copy
from fxquant.workflow import require_student

FORMAT = 8


def save(student: fx.GraphModule, path: str | os.PathLike[str]) -> Path:
    """Write a student to one safetensors file that `load` opens, and return the path.

    The file holds the graph and the weights, but no code, no pickle and no sample of your data. It appears whole or
    not at all, after a trial load. Hooks that you added to the student are left out.

    Args:
        student: a quantized model. The float graphs of `capture` and `fold_batchnorm` are refused.
        path: where to write. A safetensors file that fxquant did not write is never replaced.

    Raises:
        CheckpointError: if the file could not be loaded again, or an added hook changes the student's result.
    """
    student = require_student(unwrap(student) if isinstance(student, nn.Module) else student)
    with isolated(seed=0):
        writer = ModuleWriter(student)
        try:
            records = writer.records()
        except ValueError as error:
            raise CheckpointError(f"the student cannot be saved: {error}") from error
        answers = reliable_answers(student)
    tensors = dict(writer.values.tensors)
    if answers:
        tensors["answers"] = torch.stack(list(answers.values()))
    description = {"format": FORMAT, "modules": records, "answers": list(answers)}
    description["metadata"] = metadata_of_student(student)
    description["keeps_modules"] = info_of(student).keeps_modules
    write_tensors(path, description, tensors, check=functools.partial(rehearse_load, writer))
    return Path(path)


def load(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    rules: Iterable[Rule] = (),
    extensions: Iterable[Any] = (),
) -> Captured:
    """Open a student that `save` wrote. It comes in eval mode, on the model's device, in its saved float type.

    The file supplies the graph and all weights. Classes and functions are matched by name, so they may move to
    another file, but one that is defined inside a pass's body cannot be found. The model's layers may be renamed, and
    code that was traced through may change. An opaque or leaf module must keep the names of its class, children and
    tensors. Settings, such as a detector's threshold, come from the file.

    Args:
        model: the float model, with any weights. It supplies the code that a file cannot hold: leaf and opaque
            modules, TorchScript parts, hooks, custom operators and the classes of results.
        example_inputs: an example call, as for `quantize`.
        path: the saved student.
        rules: your own rules, if they put modules of your own classes into the student.
        extensions: your own number formats, quantizers, module classes, functions and runtimes, or the passes and
            targets that use them. If a module of yours holds what a file cannot, such as a path, pass one instance.

    Raises:
        CheckpointError: if the file is damaged or too new, needs code that was not passed, or is for another model.
    """
    require_module(model)
    example = Call.of(example_inputs)
    rules = as_rules(rules)
    extensions = list(extensions)
    number = read_description(path).get("format")
    if type(number) is not int or number < 1:
        raise CheckpointError(f"`{path}` was not written by fxquant.save")
    if number > FORMAT:
        raise CheckpointError(
            f"`{path}` has format {number}, newer than the {FORMAT} that this release reads; upgrade fxquant"
        )
    read, rebuild = (format1.read, format1.rebuild) if number == 1 else (read_tensors, _rebuild)
    description, tensors = read(path)
    keeps_modules = number <= 7 or description.get("keeps_modules") is True
    try:
        with isolated(seed=0), torch.no_grad(), keeping_modules() if keeps_modules else nullcontext():
            student = rebuild(description, tensors, model, example, rules, extensions)
            info_of(student).keeps_modules = keeps_modules
            if number <= 5:
                format5.upgrade(student)
            if number <= 6:
                format6.upgrade(student)
            if needs_fallback(unwrap(model)) or has_adapters(model):
                work = working_copy(model)
                bake_weights(work)
                if needs_fallback(work):
                    PythonFallback(work).attach(student)
            return student
    except Exception as error:
        raise CheckpointError(f"`{path}` cannot be loaded with this model and example: {summary(error)}") from error


def example_shape(path: str | os.PathLike[str]) -> list[int]:
    """The shape of the first input that a saved student was captured with. It is empty if the file does not say."""
    match read_description(path):
        case {
            "modules": [{"example": {"object": {"fields": {"args": {"tuple": [{"stand_in": [shape, *_]}, *_]}}}}}, *_]
        }:
            return shape["tuple"]
    return []


def _rebuild(
    description: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    model: nn.Module,
    example: Call,
    rules: list[Rule],
    extensions: list[Any],
) -> Captured:
    def named_by_model() -> list[Any]:
        with suppress(Error, ValueError):
            writer = ModuleWriter(capture(model, example))
            writer.records()
            return writer.values.named
        return []

    if description["format"] <= 4:
        format4.upgrade(description["modules"])
    work = working_copy(model)
    bake_weights(work)
    own = first_float(work)
    values = Reader(tensors, own.device, UserCode(work, [*extensions, *rules], named_by_model))
    student: Captured = ModuleReader(work, values).student(description["modules"])
    if description["format"] == 2:
        format2.upgrade(student)
    require_answers(student, description, tensors)
    for prefix, graph in regions(student):
        if prefix:  # The caller's example may not reach every graph below an opaque module.
            with suppress(Exception):
                annotate_with_own_example(graph)
    stored = first_float(student).dtype
    give_example(student, map_tensors(lambda x: x.to(stored) if x.dtype == own.dtype else x, example))
    return student
