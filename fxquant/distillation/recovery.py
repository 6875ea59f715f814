"""Wins back what a lossy pass lost, by fitting the student's float weights to the model's tied tensors.

This comes before ranges and rounding. So the ranges suit the activations that the student ends up with, and whatever
compares a student with its own float form sees only the noise of quantization.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.algorithms.moments import Moments
from fxquant.algorithms.regression import regress
from fxquant.distillation.blocks import is_own_layer
from fxquant.distillation.job import Distillation
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.retraining import retrain
from fxquant.distillation.schedule import jobs_of
from fxquant.distillation.snapshot import Snapshot
from fxquant.graph import analysis
from fxquant.graph.comparing import difference
from fxquant.graph.copying import clone
from fxquant.graph.layers import Geometry, folded, norm_gain
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.nn import QuantLayer, quantizers_off
from fxquant.running.batches import Batches, share_of
from fxquant.running.cache import Cache
from fxquant.running.paired import PairedRun, Teacher
from fxquant.running.progress import progress
from fxquant.running.sweep import Sweep

# A regression overfits unless it has many more patches than inputs.
_PATCHES_PER_INPUT = 60
_FEWEST_PATCHES = 20_000
_CHECKING_EVERY = 4  # One batch in this many chooses the strength of the ridge.
_CHANCE_ZEROS = 1e-3
_WIDEST = 12_288  # A covariance of this many inputs takes 600 MB, and a solve holds several.
_SHARE_LEFT = 0.25  # If the closed form leaves less than this share of the loss, training is not worth its time.
_CLEARLY_LESS = 0.9  # Training is noisy, and a few held-out samples may show a smaller gain by chance.
_SMALL_ERROR = 1e-3  # Rounding to 8 bits adds about this much to the loss of a batch.
_MOST_TRAINED_WEIGHTS = 1 << 28  # With their gradients and Adam's state, this many weights take 4 GB.
_LEAST_GAIN = 1e-6  # A BatchNorm with a smaller gain has switched its channel off, and no weight can change that.


@torch.no_grad()
def recover(student: Captured, model: Captured, data: Batches, may_train: bool) -> None:
    """Change the master weights of `student`, where that brings its held-out outputs nearer to those of `model`."""
    if not _differ(student, model, data):
        return
    layers = _refittable(student)
    with quantizers_off(student), _with_biases(layers), closing(Cache()) as cache:
        run = PairedRun(student, Teacher(clone(student), model))
        with run.restoring_state():
            for job in jobs_of(run, data, DistillOptions(), cache):
                if own_layers := [op for op in ops(job.student) if op.module in layers]:
                    _recover_graph(job, own_layers, may_train, is_whole_model=job.student is student)
        data.ranks.follow_first(*(x for layer in layers for x in _Weights(layer).parameters()))


def _differ(student: Captured, model: Captured, data: Batches) -> bool:
    first = data.part(student, range(len(data.calls(student)))[:1]).calls(student)
    with quantizers_off(student):
        differs = any(difference(call.dry_run(model), call.dry_run(student)) for call in first)
    return bool(data.ranks.total(differs))


def _recover_graph(job: Distillation, layers: list[Op], may_train: bool, is_whole_model: bool) -> None:
    error = job.error_on(job.calls, job.held_out)
    modules = [op.module for op in layers]
    lost = error()
    left = _kept_if_better(job, modules, partial(_refit_layers, job, layers), error, lost)

    parameters = [x for module in modules for x in _Weights(module).parameters()]
    is_needed = left > max(_SHARE_LEFT * lost, _SMALL_ERROR * job.ranks.total(len(job.held_out)))
    is_affordable = sum(x.numel() for x in parameters) <= _MOST_TRAINED_WEIGHTS
    if may_train and is_needed and is_affordable and all(x.element_size() >= 4 for x in parameters):
        _kept_if_better(job, modules, partial(retrain, job, parameters, is_whole_model), error, _CLEARLY_LESS * left)


def _kept_if_better(
    job: Distillation, modules: list[nn.Module], work: Callable[[], None], error: Callable[[], float], before: float
) -> float:
    """Undo `work` unless it brings the error below `before`. Returns the lower of the two."""
    start = Snapshot(modules, job.cache)
    with job.resume.seeded(job.name):
        work()
    after = error()
    start.finish(keep=after < before)
    return after if after < before else before


def _refit_layers(job: Distillation, layers: list[Op]) -> None:
    positions = {node: position for position, node in enumerate(job.student.graph.nodes)}
    with closing(job.sweep(job.calls)) as sweep:
        for stream in sweep:
            stream.unfinished = job.training
        for op in progress(layers, "refitting layers"):
            _refit(job, sweep, op, positions[op.node])


def _refit(job: Distillation, sweep: Sweep, op: Op, position: int) -> None:
    """Solve a layer in closed form, for the inputs that the layers before it, already solved, give it."""
    batches = share_of(job.training)
    pairs = _inputs_and_targets(sweep, op, position, batches)
    first = list(itertools.islice(pairs, 1))
    if not job.ranks.total(any(difference(target, op.module(x)) for x, target in first)):
        return  # No pass has changed this layer, nor any before it.
    weights = _Weights(op.module)
    rows, bias = weights.rows()
    fitted, checking = (Moments(weights.geometry, rows, bias, "covariance", _WIDEST) for _ in range(2))
    patches = max(_FEWEST_PATCHES, _PATCHES_PER_INPUT * rows.shape[2]) / job.ranks.size
    for number, (x, target) in enumerate(itertools.chain(first, pairs), 1):
        moments = fitted if number % _CHECKING_EVERY else checking
        moments.add(x, target, math.ceil(patches / len(batches)))
    for moments in (fitted, checking):
        moments.finish(job.ranks.add_up)
    if fitted.count:
        weights.add(*regress(fitted, checking, is_free=_are_free(rows)))


def _are_free(rows: Tensor) -> Tensor:
    """The zeros that a pass has made stay. A few weights are zero by chance, and a sparse solve takes much longer."""
    is_nonzero = rows != 0
    live_rows = is_nonzero[is_nonzero.any(2)]
    is_sparse = (~live_rows).sum() > _CHANCE_ZEROS * live_rows.numel()
    return is_nonzero if is_sparse else is_nonzero.any(2, keepdim=True).expand_as(rows)


def _inputs_and_targets(sweep: Sweep, op: Op, position: int, batches: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """A layer that ends a residual branch also makes up for the error of the skip path."""
    skip = _skip_beside(op)
    students, teachers = sweep.student.at(position, batches), sweep.teacher.at(position + 1, batches)
    for actual, expected in zip(students, teachers, strict=True):
        x = analysis.value_of(op.graph, op.operands[0], actual)
        target = expected[op.node.name]
        if skip is not None and actual[skip.name].shape == expected[skip.name].shape == target.shape:
            target = target + expected[skip.name] - actual[skip.name]
        yield x, target


def _skip_beside(layer: Op) -> fx.Node | None:
    """If the layer's result is only added to a tensor that is known before the layer runs, that tensor."""
    term = layer
    while [reader.kind for reader in term.readers] in (["quantize"], ["dropout"]):
        (term,) = term.readers
    if [reader.kind for reader in term.readers] != ["add"]:
        return None
    (total,) = term.readers
    others = [node for node in total.operands if isinstance(node, fx.Node) and node is not term.node]
    if len(others) != 1 or total.node.kwargs:
        return None
    skip = total.at(others[0])
    while skip.kind == "quantize" and skip.node > layer.node:
        skip = skip.at(skip.operands[0])
    return skip.node if skip.node < layer.node and not skip.is_constant and skip.node.op != "get_attr" else None


def _refittable(student: Captured) -> list[nn.Module]:
    """The model's layers, quantized or not, whose parameters serve one call and nothing else."""
    found = all_ops(student)
    uses = Counter(x for op in found if _is_layer(op) for x in op.module.parameters())
    holders: Counter[Tensor] = Counter(x for module in student.modules() for x in module.parameters(recurse=False))
    read = {id(fetch(op.graph, str(op.node.target))) for op in found if op.node.op == "get_attr"}
    layers = (op.module for op in found if _is_layer(op) and op.node.users and not getattr(op.module, "is_tied", False))
    return [
        layer
        for layer in layers
        if all(uses[x] == holders[x] == 1 and id(x) not in read for x in _Weights(layer).parameters())
    ]


def _is_layer(op: Op) -> bool:
    return is_own_layer(op) or (op.is_layer and op.module is not None and not op.has_hooks)


@contextmanager
def _with_biases(layers: list[nn.Module]) -> Iterator[None]:
    """Much of what pruning loses is a mean. A layer without a bias gets one, and keeps it if it came to be used."""
    lacking = [weights for weights in map(_Weights, layers) if weights.bias is None]
    for each in lacking:
        weight = each.layer.weight
        each.layer.bias = nn.Parameter(weight.new_zeros(each.geometry.out_channels), weight.requires_grad)
    try:
        yield
    finally:
        for each in lacking:
            if not each.layer.bias.any():
                each.layer.bias = None


class _Weights:
    """The master weights of a `QuantLayer` or of a float layer, seen as the rows that it computes with."""

    def __init__(self, module: nn.Module) -> None:
        self._quantized = module if isinstance(module, QuantLayer) else None
        self.layer: Any = self._quantized.layer if self._quantized else module
        self._norm: Any = self._quantized.norm if self._quantized else None
        self.geometry = Geometry.of(self.layer)

    @property
    def bias(self) -> Tensor | None:
        """The norm's bias if it has one, since that reaches even a channel that the norm has switched off."""
        return self._norm.bias if getattr(self._norm, "bias", None) is not None else self.layer.bias

    def parameters(self) -> list[Tensor]:
        return [x for x in (self.layer.weight, self.bias) if x is not None]

    def rows(self) -> tuple[Tensor, Tensor]:
        """`[groups, rows, K]`, and the bias as `[groups, rows]`."""
        rows, bias = self._quantized.float_rows() if self._quantized else folded(self.layer)
        return rows.reshape(self.geometry.groups, -1, rows.shape[1]), bias.reshape(self.geometry.groups, -1)

    def add(self, rows: Tensor, bias: Tensor) -> None:
        """Change the master weights, so that `rows()` grows by these."""
        rows, bias = rows.flatten(0, 1), bias.flatten()
        if self._quantized:
            gain = norm_gain(self._norm).to(bias)
            inverse_gain = gain.reciprocal().where(gain.abs() > _LEAST_GAIN, 0)
            factors = self._quantized.output_factors
            rows = self.geometry.scale_inputs(rows, 1 / self._quantized.input_factors)
            rows = rows * (factors * inverse_gain)[:, None]
            bias = bias * factors * (inverse_gain if self.bias is self.layer.bias else 1)
        self.layer.weight += self.geometry.to_weight(self.geometry.to_filters(rows)).to(self.layer.weight.dtype)
        assert self.bias is not None
        self.bias.add_(bias.to(self.bias.dtype))
