"""Calibration: activation ranges that minimize squared error."""

import itertools
import math
from collections.abc import Collection

import torch
from torch import Tensor

from fxquant.distillation.data import Batches
from fxquant.distillation.floors import floored
from fxquant.distillation.steps import choose_steps
from fxquant.distillation.streams import observe
from fxquant.distillation.team import Team
from fxquant.errors import DataError
from fxquant.formats import Format
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.stand_ins import Spread
from fxquant.graph.trees import tensors_in
from fxquant.nn import ActivationQuantizer, QuantLayer

_BATCHES_FOR_SPREADS = 2  # from which an export draws inputs to verify its file on
_BINS = 16384
_SAMPLE = 100_000  # values counted per batch; the extremes come from all of them


class Histogram:
    """Counts over `[-reach, reach]`. The reach is a power of two, so that bins merge exactly when it grows."""

    def __init__(self) -> None:
        self.counts = torch.zeros(_BINS, dtype=torch.float64)
        self.reach = 0.0
        self.extremes: list[tuple[float, float]] = []

    def add(self, x: Tensor, low: float, high: float) -> None:
        """Count a batch, clipped to `low` and `high`, which are its extremes."""
        self.extremes.append((low, high))
        self._cover(max(-low, high))
        if self.reach:
            stride = x.numel() // _SAMPLE | 1
            while math.gcd(stride, x.numel()) > 1 and stride > 1:  # or it would skip whole channels
                stride += 2
            sample = x.flatten()[int(torch.randint(stride, ())) :: stride].clamp(low, high)
            bins = (sample / self.reach).add_(1).mul_(_BINS // 2).int().clamp_(0, _BINS - 1)
            self.counts += torch.bincount(bins, minlength=_BINS).cpu() * stride

    def _cover(self, magnitude: float) -> None:
        if magnitude > 0:
            self.reach = self.reach or 2.0 ** math.ceil(math.log2(magnitude))
        while self.reach < magnitude:
            self.counts = torch.nn.functional.pad(self.counts.view(-1, 2).sum(1), (_BINS // 4, _BINS // 4))
            self.reach *= 2

    def merge(self, team: Team) -> None:
        self.extremes = [pair for own in team.gather(self.extremes) for pair in own]
        self._cover(max(team.gather(self.reach)))
        team.add_up(self.counts)

    def _unseen(self, limits: tuple[float, float]) -> Tensor:
        """`[3, 2]` likely lows and highs beyond those seen: as much data again would exceed each about once.

        Batch extremes follow a Gumbel law, whose spread says by how much. This matters for small tensors.
        """
        extremes = torch.tensor(self.extremes, dtype=torch.float64)
        seen = torch.stack([extremes[:, 0].min(), extremes[:, 1].max()])
        spread = 0.78 * extremes.std(0, correction=0) * torch.tensor([-1, 1])
        beyond = seen + torch.tensor([[0.2], [0.7], [2.1]]) * spread
        return beyond.clamp(beyond.new_tensor([limits[0], 0]), beyond.new_tensor([0, limits[1]]))

    def best_range(self, grid: Format, limits: tuple[float, float] = (-math.inf, math.inf)) -> tuple[float, float]:
        """Shrink each end in turn, for as long as finer steps gain more than clipping loses."""
        unseen = self._unseen(limits)
        if 8 << grid.bits > _BINS:  # finer than the bins, and with steps to spare
            return tuple((1.5 * unseen[-1]).clamp(*limits).tolist())
        unit = self.reach / _BINS * 2  # work in bins, so that squares stay in range whatever the magnitude
        filled = self.counts.nonzero()[:, 0]
        counts = torch.cat([self.counts[filled], torch.full((6,), 1 / 3)]).float()
        centres = torch.cat([filled - _BINS // 2 + 0.5, unseen.flatten() / unit]).float()
        centres[centres.abs() < 1] = 0  # zeros from a ReLU are exact
        widest = ends = (unseen[-1] / unit).float()
        # Clipping errors all point one way, so they add up downstream where rounding errors cancel.
        clipping_cost = max(3.0, 2**grid.bits / 25)

        def best(end: int, shares: Tensor) -> Tensor:
            candidates = ends.repeat(len(shares), 1)
            candidates[:, end] = widest[end] * shares
            scales, zero_points = grid.fit(candidates[:, :1], candidates[:, 1:])
            exact, zero_points = centres / scales, zero_points.round()
            inside = exact.clamp(grid.lowest - zero_points - 0.5, grid.highest - zero_points + 0.5)
            errors = grid.snap(inside, zero_points).sub_(inside).square_() + (exact - inside).square_() * clipping_cost
            return candidates[(errors @ counts * scales[:, 0].square()).argmin()]

        for end in (1, 0, 1) if widest.all() else (int(widest[1] > 0),):
            roughly = best(end, torch.logspace(0, -1.7, 18))[end] / widest[end]
            ends = best(end, (roughly * torch.logspace(0.085, -0.085, 11)).clamp(max=1))
        return float(ends[0]) * unit, float(ends[1]) * unit


class _Range:
    def __init__(self, op: Op) -> None:
        self.quantizer: ActivationQuantizer = op.module
        self.source = op.at(op.operands[0])
        self.histogram = Histogram()

    def see(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = widened(x).permute(x.dim_order())  # in memory order, flattening copies nothing
        extremes = torch.stack(torch.aminmax(x))
        if not extremes.isfinite().all():
            raise DataError(f"`{self.source.name}` gives NaN or Inf on this data, which cannot be quantized")
        low, high = extremes.clamp(*self.quantizer.limits).tolist()
        self.histogram.add(x, low, high)

    def settle(self, team: Team) -> None:
        quantizer = self.quantizer
        self.histogram.merge(team)
        if not self.histogram.extremes:
            return
        low, high = 0.0, min(1.0, quantizer.limits[1])  # for a tensor that was always zero
        if self.histogram.reach:
            low, high = self.histogram.best_range(quantizer.grid, quantizer.limits)
        for clip, end in zip(() if quantizer.is_preset else quantizer.clips, (low, high), strict=False):
            clip.fill_(end)
        quantizer.enabled = True


@torch.no_grad()
def calibrate(model: Captured, data: Batches, keep: Collection[ActivationQuantizer] = ()) -> None:
    """Set every range, but for those to `keep`, from one float pass. Quantizers that the data reaches turn on."""
    found = all_ops(model)
    ranges = {
        op.node: _Range(op) for op in found if isinstance(op.module, ActivationQuantizer) and op.module not in keep
    }
    reached = {}
    layers = {
        op.node: lambda _, op=op: reached.update({op.module: True}) for op in found if isinstance(op.module, QuantLayer)
    }
    watchers = floored(found, {node: watcher.see for node, watcher in ranges.items()})
    observe(model, data, {**watchers, **layers}, "calibrating")
    few = itertools.islice(map(tensors_in, data.calls(model)), _BATCHES_FOR_SPREADS)
    model.meta["input_spreads"] = [Spread.of(list(tensors)) for tensors in zip(*few, strict=False)]
    for watcher in ranges.values():
        watcher.settle(data.team)
    for layer in dict.fromkeys(op.module for op in found if op.node in layers):
        if data.team.total(layer in reached):
            choose_steps(layer, layer.float_rows()[0])
