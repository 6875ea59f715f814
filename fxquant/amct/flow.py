"""Making a config and a student, and distilling it."""

import glob
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fxquant.algorithms import RangeEstimator, Ridge, WeightSolver
from fxquant.algorithms.metrics import Loss
from fxquant.algorithms.ranges import as_estimator
from fxquant.amct.arguments import FlowError, as_runtime_errors, file_path, make_room, require
from fxquant.amct.config import Config, LayerConfig, read_json
from fxquant.amct.groups import Outline
from fxquant.amct.samples import DistillSampleBase, model_inputs
from fxquant.amct.simplified import read_simplified
from fxquant.distillation import DistillOptions, calibrate, distill_in_place
from fxquant.distillation.blocks import is_own_layer
from fxquant.distillation.schedule import Distillation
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
from fxquant.passes import Equalize, FitTarget, InsertQAT, Normalize, Pipeline, PlaceQuantizers
from fxquant.passes.insert_qat import by_exact_name, check_quantizable
from fxquant.placement import quantizers_of
from fxquant.running.batches import Batches
from fxquant.running.cache import MEMORY_BUDGET
from fxquant.targets import ASCEND, Target, as_target
from fxquant.tracing import capture
from fxquant.workflow import require_student, teacher_of

FileName = str | os.PathLike[str]
_DEFAULT_RATE = 1e-3


def create_distill_config(
    config_file: FileName, model: nn.Module, input_data: Any, config_defination: FileName | None = None
) -> None:
    """Write the JSON config for `model`, from the defaults or from the .cfg file `config_defination`."""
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
    """A student with the config's layers replaced under their own names. It computes in float until `distill`."""
    path, target = file_path("config_file", config_file), as_target(target)
    graph = _normalized(model, input_data)
    layers = {name: layer for name, layer in _read(path, Outline(graph)).layers.items() if layer.is_enabled}
    precisions = {op.name: "float" for op in all_ops(graph) if op.is_layer} | {
        name: f"w{layer.weight_bits}a{layer.activation_bits}" for name, layer in layers.items()
    }
    steps = [InsertQAT(overrides=by_exact_name(precisions)), FitTarget(target), PlaceQuantizers(target)]
    with as_runtime_errors(), isolated(seed=0), torch.no_grad():
        student = Pipeline(
            *steps, *([] if target.name == ASCEND.name else [Equalize(None, target)]), verify=True
        ).apply(graph)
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

    `ranges` and `solver` are as for `fxquant.quantize`. AMCT's own are `"ifmr"` and `"arq"`.
    """
    estimator, solver = as_estimator(ranges), DistillOptions(solver=solver).solver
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
    path.stat()
    with as_runtime_errors():
        student = require_student(unwrap(compress_model)).eval()
    graph = _normalized(model, student.example)
    config = _read(path, Outline(graph))
    with as_runtime_errors(), isolated(seed=0), torch.no_grad():
        blocks = _blocks(student, config)
        counter = itertools.count()
        loaded = (model_inputs(batch, sample_instance) for batch, _ in zip(train_loader, counter, strict=False))
        first = [map_tensors(torch.clone, batch) for batch in itertools.islice(loaded, config.batch_num)]
        with Batches.opened(itertools.chain(first, loaded)) as data, Batches.opened(first) as first_data:
            if not any(op.module.weight_quantizer.enabled for op in _layers_of(student).values()):
                _calibrate(student, first_data, data, {name for block in blocks for name in block}, estimator)
            teacher = teacher_of(model, student, graph=graph).graph
            if blocks:
                cached, steps = data.ranks.total(len(data.calls(student))), max(data.ranks.gather(next(counter)))
                options = DistillOptions(
                    "thorough",
                    [[glob.escape(name) for name in block] for block in blocks],
                    loss or (nn.MSELoss() if optimizer else None),
                    steps=int(epochs) * steps,
                    memory=0 if config.data_dump else MEMORY_BUDGET,
                    solver=solver,
                )
                training = (
                    options.steps,
                    lambda positions: cached / steps,
                    lr / _DEFAULT_RATE,
                    optimizer and _optimizer_for(optimizer, student),
                )
                distill_in_place(student, teacher, data, options, lambda job: _fit_groups(job, *training))
    return student


def _fit_groups(job: Distillation, *training: Any) -> None:
    """AMCT's order of work: the layers of the groups alone, on the data as it is, with no end-to-end stage."""
    error, trainer = (
        job.judge(job.calls, job.held_out),
        Trainer(job.training, job.held_out, job.ranks, job.cache, *training),
    )
    guard = nullcontext() if job.options.solver else job.undone_unless_better(quantizers_in(job.student), error)
    with guard, closing(job.sweep(job.calls)) as sweep:
        job.solve("start", sweep, [op for op in job.layers if op.node in job.chosen], job.training, Ridge(), USUAL)
    with job.undone_unless_better([job.student], error):
        for stage, first, block in job.blocks(sweep := job.sweep(job.calls), job.everything):
            if any(op.node in job.chosen for op in block):
                job.train_block(stage, sweep, first, block, trainer)
    sweep.close()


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
    weights, inputs = layer.module.weight_quantizer, quantizers_of(layer)[0]
    if not config.channel_wise:
        shared = replace(weights.scheme, per="tensor", symmetric=True)
        layer.module.precision, layer.module.scales_before_norm = replace(layer.module.precision, weights=shared), True
    weights.learns_steps &= config.weight_algorithm == "ulq_distill"
    weights.wts_scales.requires_grad_(weights.learns_steps)
    if config.fixed_min:
        inputs.limits = (0.0, inputs.limits[1])
    if config.clips:
        inputs.is_preset = True
        for clip, end in zip(inputs.clips, config.clips, strict=True):
            clip.fill_(end)
    inputs.acts_clip_min.clamp_(min=inputs.limits[0])


def _blocks(student: Captured, config: Config) -> list[list[str]]:
    """The quantized layers of each group. A norm that is in no group with its layer stands for that layer."""
    modules, layers = dict(student.named_modules(remove_duplicate=False)), _layers_of(student)
    grouped = {name for group in config.groups for name in group}
    owners = {op.module.norm: name for name, op in layers.items() if op.module.norm and name not in grouped}
    blocks = []
    for group in config.groups:
        if absent := [name for name in group if name in config.layers and name not in modules]:
            raise FlowError(f"the student has no layer `{absent[0]}`; it was not made from this model and config")
        if not any(list(modules[name].parameters()) for name in group if name in modules):
            raise FlowError(f"the group {group} has no parameters to train")
        blocks.append([found for name in group if (found := owners.get(modules.get(name), name)) in layers])
    return list(filter(None, blocks))


def _calibrate(
    student: Captured, first: Batches, everything: Batches, grouped: set[str], estimator: RangeEstimator
) -> None:
    """The inputs of layers in a group get their ranges from all the data, and others from the first batches."""
    if (target := info_of(student).target or ASCEND).name != ASCEND.name:
        Equalize(everything if grouped else first, target).apply(student)
    others = {quantizers_of(op)[0] for name, op in _layers_of(student).items() if name not in grouped}
    if others:
        calibrate(student, first, estimator)
    if grouped:
        calibrate(student, everything, estimator, keep=others)


def _optimizer_for(given: torch.optim.Optimizer, student: Captured) -> Callable[[list[Any]], torch.optim.Optimizer]:
    """The user's own if it holds the student's parameters, and otherwise a new one with all its settings."""
    own = set(student.parameters())
    if any(parameter in own for group in given.param_groups for parameter in group["params"]):
        given.zero_grad()
        return lambda _: given
    settings = {key: value for key, value in given.param_groups[0].items() if key != "param_names"}
    return lambda parameters: type(given)([settings | {"params": parameters}], lr=settings["lr"])  # type: ignore[call-arg]
