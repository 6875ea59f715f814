"""AMCT's three steps: make a config, make a student from it, and distill the student."""

import glob
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fxquant.algorithms import RangeEstimator, Ridge, WeightSolver
from fxquant.algorithms.metrics import Loss
from fxquant.algorithms.ranges import as_estimator
from fxquant.algorithms.solvers import as_solver
from fxquant.amct.arguments import FlowError, as_runtime_errors, file_path, make_room, require
from fxquant.amct.config import Config, LayerConfig, read_json
from fxquant.amct.groups import Outline
from fxquant.amct.optimizing import MasterWeightTrainer
from fxquant.amct.samples import DistillSampleBase, model_inputs
from fxquant.amct.simplified import read_simplified
from fxquant.distillation import DistillOptions, calibrate, distill_in_place
from fxquant.distillation.blocks import is_own_layer
from fxquant.distillation.descent import MakeOptimizer
from fxquant.distillation.job import Distillation
from fxquant.distillation.snapshot import Attempts
from fxquant.distillation.solving import USUAL
from fxquant.distillation.trainer import Trainer
from fxquant.errors import ConfigError
from fxquant.files import staged
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.state import isolated, unwrap
from fxquant.graph.trees import map_tensors
from fxquant.nn.quantizers import quantizers_in
from fxquant.passes import Equalize, FitTarget, InsertQAT, Normalize, Pass, Pipeline, PlaceQuantizers
from fxquant.passes.insert_qat import by_exact_name, check_quantizable
from fxquant.placement import quantizers_of
from fxquant.running.batches import Batches
from fxquant.running.cache import MEMORY_BUDGET
from fxquant.targets import ASCEND, Target, as_target
from fxquant.tracing import capture
from fxquant.workflow import require_student, teacher_of

FileName = str | os.PathLike[str]
_DEFAULT_RATE = 1e-3  # This is AMCT's default `lr`, and it stands for the trainer's own rates.


def create_distill_config(
    config_file: FileName, model: nn.Module, input_data: Any, config_defination: FileName | None = None
) -> None:
    """Write AMCT's JSON config for `model`, with an entry for each quantizable layer.

    Args:
        config_file: the JSON file to write.
        model: the float model.
        input_data: example inputs: a tensor, a tuple or list of positional arguments, or a dict of keyword arguments.
        config_defination: a simplified .cfg file to take the settings from. By default every layer is INT8.
    """
    path = file_path("config_file", config_file)
    source = None if config_defination is None else file_path("config_defination", config_defination)
    if source and source.resolve(strict=True) == path.resolve():
        raise ConfigError(f"config_file and config_defination are both `{path}`, which would be overwritten")
    config = read_simplified(source, Outline(_normalized(model, input_data)))
    with staged(make_room(path), ConfigError) as draft:
        draft.write_text(config.to_json())


def create_distill_model(
    config_file: FileName, model: nn.Module, input_data: Any, target: str | Target = "ascend"
) -> nn.Module:
    """Return a copy of `model` whose configured layers are quantized layers. It computes in float until `distill`.

    Args:
        config_file: the JSON file that `create_distill_config` wrote.
        model: the float model, which is not changed.
        input_data: example inputs, as for `create_distill_config`.
        target: the runtime to quantize for. With `"onnxruntime"` or `"openvino"`, `save_distill_model` writes
            standard Q/DQ files.
    """
    path = file_path("config_file", config_file)
    target = as_target(target)
    graph = _normalized(model, input_data)
    layers = {name: layer for name, layer in _read(path, Outline(graph)).layers.items() if layer.is_enabled}
    precisions = {op.name: "float" for op in all_ops(graph) if op.is_layer}
    precisions |= {name: f"w{layer.weight_bits}a{layer.activation_bits}" for name, layer in layers.items()}
    steps: list[Pass] = [InsertQAT(overrides=by_exact_name(precisions)), FitTarget(target), PlaceQuantizers(target)]
    if _is_equalized(target):
        steps.append(Equalize(None, target))
    with as_runtime_errors(), isolated(seed=0), torch.no_grad():
        student = Pipeline(*steps, verify=True).apply(graph)
        for name, op in _layers_of(student).items():
            _configure(op, layers[name])
    if isinstance(model, DistributedDataParallel):
        return DistributedDataParallel(student, model.device_ids, process_group=model.process_group)
    return student


def distill(
    model: nn.Module,
    compress_model: nn.Module,
    config_file: FileName,
    train_loader: Iterable[Any],
    epochs: int = 1,
    lr: float = _DEFAULT_RATE,
    sample_instance: DistillSampleBase | None = None,
    loss: Loss | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    ranges: str | RangeEstimator = "mse",
    solver: str | WeightSolver | None = None,
) -> nn.Module:
    """Calibrate `compress_model` and fit its groups to the float `model`, in place. Returns it, in eval mode.

    Args:
        model: the float model, which is not changed.
        compress_model: the student that `create_distill_model` returned.
        config_file: the JSON config that the student was made from.
        train_loader: any iterable of batches. It is read once.
        epochs: each epoch gives each group as many gradient steps as the loader has batches.
        lr: scales the built-in learning rates, which 1e-3 leaves as they are.
        sample_instance: picks the model's inputs from a batch. It is not needed if each batch starts with the inputs.
        loss: `loss(student_tensor, teacher_tensor)` on a group's outputs.
        optimizer: trains each group's own parameters, in place of the built-in training. If it was made for other
            parameters, a new optimizer gets the settings of its first parameter group.
        ranges: what chooses activation ranges, as for `fxquant.quantize`. AMCT's own is `"ifmr"`.
        solver: what rounds weights, as for `fxquant.quantize`. AMCT's own is `"arq"`.
    """
    estimator = as_estimator(ranges)
    solver = None if solver is None else as_solver(solver)
    require("compress_model", compress_model, nn.Module, "a torch.nn.Module")
    require("train_loader", train_loader, Iterable, "a DataLoader or another iterable of batches")
    require("epochs", epochs, numbers.Integral, "a whole number")
    require("lr", lr, numbers.Real, "a number")
    require("sample_instance", sample_instance, DistillSampleBase | None, "an instance of a DistillSampleBase subclass")
    require("loss", loss, Callable | None, "a function of two tensors")
    require("optimizer", optimizer, torch.optim.Optimizer | None, "a torch.optim.Optimizer")
    if epochs < 1 or not 0 <= lr < math.inf:
        raise ConfigError(f"epochs must be at least 1 and lr not negative, but they are {epochs} and {lr}")
    path = file_path("config_file", config_file)
    path.stat()  # A missing file is reported before the model is captured.
    with as_runtime_errors():
        student = require_student(unwrap(compress_model)).eval()
    graph = _normalized(model, student.example)
    config = _read(path, Outline(graph))
    with as_runtime_errors(), isolated(seed=0), torch.no_grad():
        blocks = _blocks(student, config)
        loaded = _Loader(train_loader, sample_instance)
        first = [map_tensors(torch.clone, batch) for batch in itertools.islice(loaded, config.batch_num)]
        with Batches.opened(itertools.chain(first, loaded)) as data, Batches.opened(first) as first_data:
            if not any(op.module.weight_quantizer.enabled for op in _layers_of(student).values()):
                _calibrate(student, first_data, data, {name for block in blocks for name in block}, estimator)
            teacher = teacher_of(model, student, graph=graph).graph
            if not blocks:
                return student

            # An epoch has a step for each of the loader's batches, whatever size they have been cut to.
            cut_batches = data.ranks.total(len(data.calls(student)))
            steps_per_epoch = max(data.ranks.gather(loaded.count))
            if optimizer and not loss:
                loss = nn.MSELoss()
            options = DistillOptions(
                "thorough",
                blocks=[[glob.escape(name) for name in block] for block in blocks],
                loss=loss,
                memory=0 if config.data_dump else MEMORY_BUDGET,
                solver=solver,
            )
            schedule = partial(
                _fit_groups,
                steps=int(epochs) * steps_per_epoch,
                batches_per_step=cut_batches / steps_per_epoch,
                rate=lr / _DEFAULT_RATE,
                make_optimizer=_optimizer_for(optimizer, student) if optimizer else None,
            )
            distill_in_place(student, teacher, data, options, schedule)
    return student


class _Loader(Iterator[Any]):
    """Gives the model's inputs from each of the user's batches, and counts the batches."""

    def __init__(self, batches: Iterable[Any], sample_instance: DistillSampleBase | None) -> None:
        self._batches = iter(batches)
        self._sample_instance = sample_instance
        self.count = 0

    def __next__(self) -> Any:
        batch = next(self._batches)
        self.count += 1
        return model_inputs(batch, self._sample_instance)


def _fit_groups(
    job: Distillation, steps: int, batches_per_step: float, rate: float, make_optimizer: MakeOptimizer | None
) -> None:
    """AMCT's order of work: the layers of the groups alone, on the data as it is, with no end-to-end stage."""
    attempts = Attempts(job.error_on(job.calls, job.held_out), job.cache)

    # A solver that the user chose is taken at its word.
    guard = nullcontext() if job.options.solver else attempts.undone_if_worse(quantizers_in(job.student))
    with guard, closing(job.sweep(job.calls)) as sweep:
        job.solve("start", sweep, [op for op in job.layers if op.node in job.chosen], job.training, Ridge(), USUAL)

    settings = job.training, job.held_out, job.ranks, job.cache, steps, lambda _: batches_per_step, rate
    trainer = MasterWeightTrainer(*settings, make_optimizer) if make_optimizer else Trainer(*settings)
    with attempts.undone_if_worse([job.student]), closing(job.sweep(job.calls)) as sweep:
        for block in job.blocks(sweep, job.all_batches):
            if any(op.node in job.chosen for op in block.ops):
                job.train_block(block, sweep, trainer)


def _is_equalized(target: Target) -> bool:
    """AMCT's own flow, for Ascend, has no equalization. Other targets get it as they do in `quantize`."""
    return target.name != ASCEND.name


def _normalized(model: nn.Module, input_data: Any) -> Captured:
    require("model", model, nn.Module, "a torch.nn.Module")
    with as_runtime_errors(), isolated(seed=0):
        check_quantizable(model)
        require_inputs(input_data)
        return Normalize().apply(capture(model, input_data))


def require_inputs(input_data: Any) -> None:
    require("input_data", input_data, (Tensor, tuple, list, Mapping, Call), "a tensor, or a tuple or dict of inputs")


def _read(path: Any, outline: Outline) -> Config:
    return read_json(path, {name: outline.type_of(name) for name in outline.layers}, outline.members)


def _layers_of(student: Captured) -> dict[str, Op]:
    return {op.name: op for op in all_ops(student) if is_own_layer(op)}


def _configure(layer: Op, config: LayerConfig) -> None:
    weights = layer.module.weight_quantizer
    inputs = quantizers_of(layer)[0]
    if not config.channel_wise:
        layer.module.share_scale_before_norm()
    if config.weight_algorithm != "ulq_distill":
        weights.learns_steps = False
    weights.wts_scales.requires_grad_(weights.learns_steps)
    inputs.requires_grad_()  # AMCT learns the ranges of a frozen model too.
    if config.fixed_min:
        inputs.limits = (0.0, inputs.limits[1])
    if config.clips:
        inputs.is_preset = True
        for clip, end in zip(inputs.clips, config.clips, strict=True):
            clip.fill_(end)
    inputs.acts_clip_min.clamp_(min=inputs.limits[0])


def _blocks(student: Captured, config: Config) -> list[list[str]]:
    """The quantized layers of each group. A norm that is in no group with its layer stands for that layer."""
    modules = dict(student.named_modules(remove_duplicate=False))
    layers = _layers_of(student)
    grouped = {name for group in config.groups for name in group}
    owners = {op.module.norm: name for name, op in layers.items() if op.module.norm and name not in grouped}
    blocks = []
    for group in config.groups:
        if absent := [name for name in group if name in config.layers and name not in modules]:
            raise FlowError(f"the student has no layer `{absent[0]}`; it was not made from this model and config")
        if not any(list(modules[name].parameters()) for name in group if name in modules):
            raise FlowError(f"the group {group} has no parameters to train")
        members = [owners.get(modules.get(name), name) for name in group]
        if block := [name for name in members if name in layers]:
            blocks.append(block)
    return blocks


def _calibrate(
    student: Captured, first: Batches, everything: Batches, grouped: set[str], estimator: RangeEstimator
) -> None:
    """The inputs of layers in a group get their ranges from all the data, and others from the first batches."""
    target = info_of(student).target or ASCEND
    if _is_equalized(target):
        Equalize(everything if grouped else first, target).apply(student)
    others = {quantizers_of(op)[0] for name, op in _layers_of(student).items() if name not in grouped}
    if others:
        calibrate(student, first, estimator)
    if grouped:
        calibrate(student, everything, estimator, keep=others)


def _optimizer_for(given: torch.optim.Optimizer, student: Captured) -> MakeOptimizer:
    """The user's optimizer if it holds the student's parameters, and otherwise a new optimizer with its settings."""
    own = set(student.parameters())
    if any(parameter in own for group in given.param_groups for parameter in group["params"]):
        given.zero_grad()
        return lambda _: given
    settings = {key: value for key, value in given.param_groups[0].items() if key != "param_names"}
    return lambda parameters: type(given)([settings | {"params": parameters}], lr=settings["lr"])  # type: ignore[call-arg]
