"""Inputs made from a model alone: inputs on which its BatchNorms see the statistics that they remember."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import AccuracyWarning, DataError, summary
from fxquant.formats import Precision
from fxquant.graph.calls import Call
from fxquant.graph.copying import clone
from fxquant.graph.cuda_settings import differentiable_in_eval_mode
from fxquant.graph.state import unwrap
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.running.data_checks import trained_norms
from fxquant.running.progress import progress
from fxquant.tracing.tracer import Stop

# Each step on each batch runs the model forward and backward, so these numbers trade time for likeness.
_BATCHES = 4
_VALUES_PER_BATCH = 1_250_000  # Eight photos have about this many.
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 64  # A batch needs two samples to have a variance.
_STEPS = 16  # Each step runs the whole model forward and backward.
_LEVEL_STEPS = 40  # These steps are cheap, since they stop at the first norm.
_RATE, _BETAS = 0.2, (0.5, 0.9)  # With so few steps, Adam must take long ones and forget quickly.

_GAINS = [4.0**power for power in sorted(range(-4, 9), key=abs)]  # They are in order of their distance from 1.
_AS_GOOD = 1.01  # A gain nearer to 1 wins if its mismatch is within this factor of the least.
_VARIANCE_FLOOR = 1e-3  # Without this share of the mean variance, dead channels would count the most.
_OWN_NOISE, _SHARED_NOISE = 0.4, 0.9  # The colour channels of a photo mostly agree.
_FEWEST_CLASSES = 10  # With fewer, exciting one class for each picture would make too little variety.
_CLASS_WEIGHT = 0.03  # The weight is small, so that the statistics remain the main aim.
_IMAGE_PEAK = 2.0  # Pixels end at about this many deviations, whereas sound has rare peaks.
_CONTRASTS = (0.5, 1.4)  # Statistics say how large a typical sample is, and real samples vary about that.

_LARGEST_MISMATCH = 1.0  # Eight real photos have a mismatch of a third.
_MOST_LAYERS_PER_NORM = 3  # With more layers, most of them have no norm to say what their inputs are like.

_INTERPOLATIONS = {3: "linear", 4: "bilinear", 5: "trilinear"}
_CANNOT = "there is no data, and synthetic inputs can be made from BatchNorm statistics"


def synthetic_data(model: nn.Module, example_inputs: Any, precision: str | Precision) -> Iterator[Any] | None:
    """Batches that are made as they are read.

    None if `precision` needs no data or real data, or if `model` has no trained BatchNorm.
    """
    asked = Precision.of(precision)
    has_ranges = asked.input_scheme is not None and not asked.input_scheme.dynamic
    if not has_ranges or asked.is_narrow or not isinstance(model, nn.Module) or not trained_norms(model):
        return None
    return _batches(model, Call.of(example_inputs))


class _Critic:
    """A copy of the model that says how far an input is from the statistics of its norms."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        self.model = set_mode(clone(unwrap(model)), False).requires_grad_(False)
        self.example = example
        self.norms = trained_norms(self.model)
        self.layout = torch.contiguous_format

    def choose_layout(self, x: Tensor) -> None:
        """Convs are faster with channels last, but a `view` may need the usual layout."""
        if x.dim() == 4:
            self.layout = torch.channels_last
            if self._why_no_gradient(x) is None:
                return
        self.layout = torch.contiguous_format
        if problem := self._why_no_gradient(x):
            raise DataError(f"{_CANNOT} only by gradients, but {problem}. Give real data")

    def _why_no_gradient(self, x: Tensor) -> str | None:
        try:
            mismatch, _ = self.mismatch(x.detach().requires_grad_())
        except Exception as error:
            return f"on a batch of shape {list(x.shape)} the model fails with {summary(error)}"
        return None if mismatch.requires_grad else "no gradient leads from them to the input"

    def mismatch(self, x: Tensor, most_norms: float = math.inf) -> tuple[Tensor, Any]:
        """The mean distance from the first norms' statistics, and the model's result if it ran to its end."""
        errors = []
        result = None

        def measure(norm: Any, inputs: tuple[Tensor, ...]) -> None:
            errors.append(_distance(inputs[0].float(), norm.running_mean.float(), norm.running_var.float()))
            if len(errors) >= most_norms:
                raise Stop

        with ExitStack() as stack, suppress(Stop):
            for norm in self.norms:
                stack.enter_context(norm.register_forward_pre_hook(measure))
            dtype = tensors_in(self.example)[0].dtype
            call = with_tensors(self.example, [x.to(dtype, copy=True, memory_format=self.layout)])
            with differentiable_in_eval_mode(self.model):
                result = self.model(*call.args, **call.kwargs)
        if not errors:
            return x.new_zeros(()), result
        return torch.stack(errors).mean(), result


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance. Autograd's own steps would pass over the tensor several times as often."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, for_mean: Tensor, for_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        shape = (-1, *[1] * (x.dim() - 2))
        count = x.numel() / len(mean)
        slope = 2 * for_variance / count
        return torch.addcmul((for_mean / count - slope * mean).view(shape), x, slope.view(shape))


def _distance(x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """In deviations: the root mean square of how far the channels' means and spreads are from these statistics."""
    found_mean, found_variance = _Moments.apply(x)
    floor = _VARIANCE_FLOOR * variance.mean() + 1e-20
    offsets = (found_mean - mean).square() / (variance + floor)
    spreads = ((found_variance + floor) / (variance + floor)).log().square() / 4
    return (offsets + spreads).mean().add(1e-8).sqrt()


class _Pyramid:
    """A batch as a sum of noises of every coarseness, as natural signals are. Broad shapes then form in few steps."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        count, channels, *sides = shape
        depth = max(1, max(sides).bit_length() - 1) if len(shape) in _INTERPOLATIONS else 1
        self.levels: list[Tensor] = []
        """The coarsest noise comes first."""
        for level in reversed(range(depth)):
            sizes = [math.ceil(side / 2**level) for side in sides]
            noise = torch.randn(count, channels, *sizes)
            if len(sides) == 2:
                noise = _OWN_NOISE * noise + _SHARED_NOISE * torch.randn(count, 1, *sizes)
            self.levels.append(noise.to(device).requires_grad_())

    def __call__(self) -> Tensor:
        x = self.levels[0]
        for level in self.levels[1:]:
            x = level + F.interpolate(x, level.shape[2:], mode=_INTERPOLATIONS[x.dim()])
        x = x / math.sqrt(len(self.levels))
        return _IMAGE_PEAK * torch.tanh(x / _IMAGE_PEAK) if x.dim() == 4 else x


def _minimize(loss: Callable[[], Tensor], tensors: list[Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam(tensors, _RATE, betas=_BETAS)
    for step in range(steps):
        # The rate holds for half of the steps, and then falls to zero.
        optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / steps))
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def _fit_level(critic: _Critic, noise: Tensor) -> Callable[[Tensor], Tensor]:
    """A gain, and an offset for each channel, from the first norm alone. Inputs may run to 1, or to 255."""

    def at_first_norm(x: Tensor) -> Tensor:
        return critic.mismatch(x, most_norms=1)[0]

    errors = torch.stack([at_first_norm(noise * gain) for gain in _GAINS]).nan_to_num(math.inf)
    are_good = (errors <= _AS_GOOD * errors.min()).tolist()
    gain = _GAINS[are_good.index(True)]
    stretch = noise.new_zeros((), requires_grad=True)
    offset = noise.new_zeros(noise.shape[1], *[1] * (noise.dim() - 2), requires_grad=True)

    def levelled(x: Tensor) -> Tensor:
        return gain * (x * stretch.exp() + offset)

    _minimize(lambda: at_first_norm(levelled(noise)), [stretch, offset], _LEVEL_STEPS)
    return levelled


def _fit_batch(critic: _Critic, pyramid: _Pyramid, levelled: Callable[[Tensor], Tensor]) -> None:
    draws = torch.rand(len(pyramid.levels[0]))

    def loss() -> Tensor:
        error, result = critic.mismatch(levelled(pyramid()))
        is_matrix = isinstance(result, Tensor) and result.is_floating_point() and result.dim() == 2
        if not is_matrix or len(result) != len(draws) or result.shape[1] < _FEWEST_CLASSES:
            return error
        # A real picture shows some class, and so excites the last layers more than any texture does.
        classes = (draws * result.shape[1]).long().to(result.device)
        return error + _CLASS_WEIGHT * F.cross_entropy(result, classes)

    _minimize(loss, pyramid.levels, _STEPS)


@torch.enable_grad()
def _batches(model: nn.Module, example: Call) -> Iterator[tuple[Any, ...]]:
    """The batches take the shape and the dtype of the example's tensor, and none of its values."""
    like, *others = tensors_in(example)
    if others or not like.is_floating_point() or like.dim() < 2:
        raise DataError(f"{_CANNOT} only for a model that takes one float tensor, with the batch first. Give real data")
    values_per_sample = max(1, like.shape[1:].numel())
    count = min(max(_VALUES_PER_BATCH // values_per_sample, _FEWEST_SAMPLES), _MOST_SAMPLES)
    critic = _Critic(model, example)
    pyramids = [_Pyramid((count, *like.shape[1:]), like.device) for _ in range(_BATCHES)]
    noise = pyramids[0]().detach()
    critic.choose_layout(noise)
    levelled = _fit_level(critic, noise)
    lowest, highest = map(math.log10, _CONTRASTS)
    contrasts = torch.logspace(lowest, highest, count).to(noise).view(-1, *[1] * (like.dim() - 1))
    for pyramid in progress(pyramids, "making inputs"):
        _fit_batch(critic, pyramid, levelled)
        if pyramid is pyramids[0]:
            _warn_if_doubtful(critic, levelled(pyramid()).detach())
        call = with_tensors(example, [levelled(pyramid() * contrasts).detach()])
        yield (*call.args, *call.kwargs.values())


def _warn_if_doubtful(critic: _Critic, x: Tensor) -> None:
    layers = sum(map(_has_weight_matrix, critic.model.modules()))
    error = float(critic.mismatch(x)[0])
    if error > _LARGEST_MISMATCH or math.isnan(error):
        reason = f"they stay {error:.2g} deviations from the statistics of its BatchNorms"
    elif layers > _MOST_LAYERS_PER_NORM * len(critic.norms):
        reason = f"its {layers} layers have only {len(critic.norms)} BatchNorms"
    else:
        return
    message = f"the synthetic inputs for this model may be unlike real inputs: {reason}. Give real data"
    warnings.warn(message, AccuracyWarning, stacklevel=2)


def _has_weight_matrix(module: nn.Module) -> bool:
    weight = next(module.parameters(recurse=False), None)
    return weight is not None and weight.dim() > 1
