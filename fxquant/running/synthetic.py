"""Inputs made from a model alone: those on which its BatchNorms see the statistics that they remember."""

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
from fxquant.graph.state import clone, unwrap
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.running.data_checks import trained_norms
from fxquant.running.evaluator import progress
from fxquant.tracing.tracer import Stop

_BATCHES = 4
_VALUES_PER_BATCH = 1_250_000  # eight photos
_STEPS, _LEVEL_STEPS, _RATE = 16, 40, 0.2
_FEWEST_COLUMNS = 10  # With fewer, exciting one column for each picture would make too little variety.
_CLASS_WEIGHT = 0.03
_IMAGE_PEAK = 2.0  # deviations. Pixels are bounded, where sound has rare peaks
_CONTRASTS = (0.5, 1.4)  # statistics say how large a typical sample is, and real ones vary about that
_LARGEST_MISMATCH = 1.0  # eight photos have a third
_LAYERS_PER_NORM = 3
_CANNOT = "there is no data, and inputs can be made from BatchNorms"


def synthetic_data(model: nn.Module, example_inputs: Any, precision: str | Precision) -> Iterator[Any] | None:
    """Batches that are made as they are read. None if `precision` needs none or real ones, or `model` tells nothing."""
    asked = Precision.of(precision)
    has_ranges = asked.input_scheme is not None and not asked.input_scheme.dynamic
    if not has_ranges or asked.is_narrow or not isinstance(model, nn.Module) or not trained_norms(model):
        return None
    return _batches(model, Call.of(example_inputs))


class _Critic:
    """A copy of the model that says how far an input is from the statistics of its norms."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        self.model, self.example = set_mode(clone(unwrap(model)), False).requires_grad_(False), example
        self.norms, self.layout = trained_norms(self.model), torch.contiguous_format

    def try_out(self, x: Tensor) -> None:
        """Also chooses the layout: convs are faster with channels last, but a `view` may need the usual one."""
        for self.layout in [torch.channels_last] * (x.dim() == 4) + [torch.contiguous_format]:
            problem = "no gradient leads from them to the input"
            try:
                if self.mismatch(x.detach().requires_grad_())[0].requires_grad:
                    return
            except Exception as error:
                problem = f"on a batch of shape {list(x.shape)} the model fails with {summary(error)}"
        raise DataError(f"{_CANNOT} only by gradients, but {problem}. Give real data")

    def mismatch(self, x: Tensor, most_norms: float = math.inf) -> tuple[Tensor, Any]:
        """The mean over the first norms, and the model's result if it ran to its end."""
        errors, result = [], None

        def measure(norm: Any, inputs: tuple[Tensor, ...]) -> None:
            errors.append(_distance(inputs[0].float(), norm.running_mean.float(), norm.running_var.float()))
            if len(errors) >= most_norms:
                raise Stop

        with ExitStack() as stack, suppress(Stop):
            for norm in self.norms:
                stack.enter_context(norm.register_forward_pre_hook(measure))
            call = with_tensors(
                self.example, [x.to(tensors_in(self.example)[0].dtype, copy=True, memory_format=self.layout)]
            )
            result = self.model(*call.args, **call.kwargs)
        return (torch.stack(errors).mean() if errors else x.new_zeros(())), result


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
        shape, count = (-1, *[1] * (x.dim() - 2)), x.numel() / len(mean)
        slope = 2 * for_variance / count
        return torch.addcmul((for_mean / count - slope * mean).view(shape), x, slope.view(shape))


def _distance(x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    found_mean, found_variance = _Moments.apply(x)
    floor = 1e-3 * variance.mean() + 1e-20  # or dead channels would count the most
    offsets = (found_mean - mean).square() / (variance + floor)
    spreads = ((found_variance + floor) / (variance + floor)).log().square() / 4
    return (offsets + spreads).mean().add(1e-8).sqrt()


class _Pyramid:
    """A batch as a sum of noises of every coarseness, as natural signals are. Broad shapes then form in few steps."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        count, channels, *sides = shape
        self.levels: list[Tensor] = []
        for level in reversed(range(max(1, max(sides).bit_length() - 1) if 1 <= len(sides) <= 3 else 1)):
            sizes = [-(-side // 2**level) for side in sides]
            noise = torch.randn(count, channels, *sizes)
            noise = 0.4 * noise + 0.9 * torch.randn(count, 1, *sizes) if len(sides) == 2 else noise  # colours agree
            self.levels.append(noise.to(device).requires_grad_())

    def __call__(self) -> Tensor:
        x = self.levels[0]
        for level in self.levels[1:]:
            x = level + F.interpolate(x, level.shape[2:], mode=("linear", "bilinear", "trilinear")[x.dim() - 3])
        x = x / math.sqrt(len(self.levels))
        return _IMAGE_PEAK * torch.tanh(x / _IMAGE_PEAK) if x.dim() == 4 else x


def _minimize(loss: Callable[[], Tensor], tensors: list[Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam(tensors, _RATE, betas=(0.5, 0.9))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / steps))
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def _fit_level(critic: _Critic, noise: Tensor) -> Callable[[Tensor], Tensor]:
    """A gain, and an offset for each channel, from the first norm alone. Inputs may run to 1, or to 255."""
    gains = [4.0**power for power in sorted(range(-4, 9), key=abs)]
    errors = torch.stack([critic.mismatch(noise * gain, 1)[0] for gain in gains]).nan_to_num(math.inf)
    gain = gains[int((errors <= 1.01 * errors.min()).int().argmax())]
    stretch = noise.new_zeros((), requires_grad=True)
    offset = noise.new_zeros(noise.shape[1], *[1] * (noise.dim() - 2), requires_grad=True)

    def levelled(x: Tensor) -> Tensor:
        return gain * (x * stretch.exp() + offset)

    _minimize(lambda: critic.mismatch(levelled(noise), 1)[0], [stretch, offset], _LEVEL_STEPS)
    return levelled


def _fit_batch(critic: _Critic, pyramid: _Pyramid, levelled: Callable[[Tensor], Tensor]) -> None:
    draws = torch.rand(len(pyramid.levels[0]))

    def loss() -> Tensor:
        error, result = critic.mismatch(levelled(pyramid()))
        is_table = isinstance(result, Tensor) and result.is_floating_point() and result.dim() == 2
        if not is_table or len(result) != len(draws) or result.shape[1] < _FEWEST_COLUMNS:
            return error
        # A real picture shows some class, and so excites the last layers more than any texture does.
        return error + _CLASS_WEIGHT * F.cross_entropy(result, (draws * result.shape[1]).long().to(result.device))

    _minimize(loss, pyramid.levels, _STEPS)


@torch.enable_grad()
def _batches(model: nn.Module, example: Call) -> Iterator[tuple[Any, ...]]:
    """Of the example's tensor they take the shape and the type, and no value."""
    like, *others = tensors_in(example)
    if others or not like.is_floating_point() or like.dim() < 2:
        raise DataError(f"{_CANNOT} only for a model that takes one float tensor, with the batch first. Give real data")
    count = min(max(_VALUES_PER_BATCH // max(1, like.shape[1:].numel()), 2), 64)
    critic, pyramids = (
        _Critic(model, example),
        [_Pyramid((count, *like.shape[1:]), like.device) for _ in range(_BATCHES)],
    )
    noise = pyramids[0]().detach()
    critic.try_out(noise)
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
    layers = sum(next(each.parameters(False), torch.zeros(())).dim() > 1 for each in critic.model.modules())
    if not (error := float(critic.mismatch(x)[0])) <= _LARGEST_MISMATCH:
        reason = f"they stay {error:.2g} deviations from the statistics of its BatchNorms"
    elif layers > _LAYERS_PER_NORM * len(critic.norms):
        reason = f"its {layers} layers have only {len(critic.norms)} BatchNorms"
    else:
        return
    message = f"the inputs that were made for this model may be unlike real ones: {reason}. Give real data"
    warnings.warn(message, AccuracyWarning, stacklevel=2)
