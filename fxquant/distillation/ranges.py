"""Calibration: activation ranges and weight steps that minimize squared error."""

import math

import torch
from torch import Tensor

from fxquant.distillation.data import Batches
from fxquant.distillation.streams import observe
from fxquant.errors import DataError
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, ops
from fxquant.nn import ActivationQuantizer, QuantLayer, WeightQuantizer
from fxquant.nn.quantizers import SMALLEST_STEP, pair_sums

_BINS = 16384
_SAMPLE = 100_000  # values counted per batch; the extremes come from all of them


class Histogram:
    """Counts over `[-reach, reach]`. The reach doubles as needed, which merges bins exactly."""

    def __init__(self) -> None:
        self.counts = torch.zeros(_BINS, dtype=torch.float64)
        self.reach = 0.0
        self.extremes: list[tuple[float, float]] = []

    def add(self, x: Tensor, low: float, high: float) -> None:
        """Count a batch, clipped to `low` and `high`, which are its extremes."""
        self.extremes.append((low, high))
        self.reach = self.reach or max(-low, high, 0.0)
        while self.reach < max(-low, high):
            self.counts = torch.nn.functional.pad(self.counts.view(-1, 2).sum(1), (_BINS // 4, _BINS // 4))
            self.reach *= 2
        if self.reach:
            stride = x.numel() // _SAMPLE | 1
            sample = x.flatten()[int(torch.randint(stride, ())) :: stride].clamp(low, high)
            bins = (sample / self.reach).add_(1).mul_(_BINS // 2).int().clamp_(0, _BINS - 1)
            self.counts += torch.bincount(bins, minlength=_BINS).cpu() * stride

    def _unseen(self, limits: tuple[float, float]) -> Tensor:
        """`[3, 2]` likely lows and highs beyond those seen: as much data again would exceed each about once.

        Batch extremes follow a Gumbel law, whose spread says by how much. This matters for small tensors.
        """
        extremes = torch.tensor(self.extremes, dtype=torch.float64)
        seen = torch.stack([extremes[:, 0].min(), extremes[:, 1].max()])
        spread = 0.78 * extremes.std(0, correction=0) * torch.tensor([-1, 1])
        beyond = seen + torch.tensor([[0.2], [0.7], [2.1]]) * spread
        return beyond.clamp(beyond.new_tensor([limits[0], 0]), beyond.new_tensor([0, limits[1]]))

    def best_range(self, steps: int, limits: tuple[float, float] = (-math.inf, math.inf)) -> tuple[float, float]:
        """Shrink each end in turn, for as long as finer steps gain more than clipping loses."""
        unseen = self._unseen(limits)
        if steps * 8 > _BINS:  # finer than the bins, and with steps to spare
            return tuple((1.5 * unseen[-1]).clamp(*limits).tolist())
        unit = self.reach / _BINS * 2  # work in bins, so that squares stay in range whatever the magnitude
        filled = self.counts.nonzero()[:, 0]
        counts = torch.cat([self.counts[filled], torch.full((6,), 1 / 3)]).float()
        centres = torch.cat([filled - _BINS // 2 + 0.5, unseen.flatten() / unit]).float()
        centres[centres.abs() < 1] = 0  # zeros from a ReLU are exact
        widest = ends = (unseen[-1] / unit).float()
        # Clipping errors all point one way, so they add up downstream where rounding errors cancel.
        clipping_cost = max(1.0, steps / 25)
        shares = torch.logspace(0, -1.7, 100)
        for end in (1, 0, 1) if widest.all() else (int(widest[1] > 0),):
            candidates = ends.repeat(len(shares), 1)
            candidates[:, end] = widest[end] * shares
            scales = (candidates[:, 1:] - candidates[:, :1]) / steps
            lowest = (candidates[:, :1] / scales).round()
            exact = centres / scales
            inside = exact.clamp(lowest - 0.5, lowest + steps + 0.5)
            errors = (inside.round() - inside).square_() + (exact - inside).square_() * clipping_cost
            ends = candidates[(errors @ counts * scales[:, 0].square()).argmin()]
        return float(ends[0]) * unit, float(ends[1]) * unit


class _Range:
    def __init__(self, op: Op) -> None:
        self.quantizer: ActivationQuantizer = op.module
        self.source = op.at(op.operands[0])
        self.histogram: Histogram | None = None

    def see(self, x: Tensor) -> None:
        if not x.numel():
            return
        x, producer = widened(x), self.source.module
        if isinstance(producer, QuantLayer) and producer.output_floor is not None:
            x = torch.maximum(x, producer.geometry.per_channel(producer.output_floor / producer.output_factors))
        extremes = torch.stack(torch.aminmax(x))
        if not extremes.isfinite().all():
            raise DataError(f"`{self.source.name}` gives NaN or Inf on this data, which cannot be quantized")
        low, high = extremes.clamp(*self.quantizer.limits).tolist()
        self.histogram = self.histogram or Histogram()
        self.histogram.add(x, low, high)

    def settle(self) -> None:
        quantizer = self.quantizer
        if self.histogram is None:
            return
        low, high = 0.0, min(1.0, quantizer.limits[1])  # for a tensor that was always zero
        if self.histogram.reach:
            low, high = self.histogram.best_range(quantizer.grid.highest - quantizer.grid.lowest, quantizer.limits)
        quantizer.acts_clip_min.fill_(low)
        quantizer.acts_clip_max.fill_(high)
        quantizer.enabled = True


def choose_steps(quantizer: WeightQuantizer, rows: Tensor, importance: Tensor | None = None) -> None:
    """Search each row's step, weighing the error of each weight by `importance`.

    Below 8 bits the range is asymmetric: its codes still fit int8 once the zero point is taken off.
    """
    grid = quantizer.grid
    low, high = rows.amin(1).clamp(max=0), rows.amax(1).clamp(min=0)
    if grid.bits < 8:
        full = (high - low) / (grid.highest - grid.lowest)
        zero_points = (grid.lowest - low / full.clamp(min=SMALLEST_STEP)).round()
    else:
        full, zero_points = torch.maximum(-low, high) / grid.highest, torch.zeros_like(low)
    if (limit := quantizer.binding_pair_limit) and rows.shape[1] > 1:
        full = torch.maximum(full, pair_sums(rows).abs().amax(1) / limit)
    # A dead row still carries a bias, whose grid must be fine.
    is_live = full > SMALLEST_STEP
    full = full.where(is_live, full[is_live].min() if is_live.any() else 1e-4)
    shares = {8: [1.0], 7: [1.0, 0.95, 0.9]}.get(grid.bits) or torch.linspace(1, 0.1 * grid.bits, 16).tolist()
    errors = []
    for share in shares:
        steps = rows / (full * share)[:, None]
        error = grid.snap(steps, zero_points[:, None]).sub_(steps).square_()
        errors.append((error if importance is None else error.mul_(importance)).sum(1) * share**2)
    quantizer.base_steps.copy_(full * full.new_tensor(shares)[torch.stack(errors).argmin(0)])
    quantizer.wts_offsets.copy_(zero_points)
    quantizer.wts_scales.fill_(1)
    quantizer.corrections.zero_()
    quantizer.bias_corrections.zero_()
    quantizer.enabled = True


@torch.no_grad()
def calibrate(model: Captured, data: Batches) -> None:
    """Set every range from one float pass, and turn the quantizers on. What the data never reaches stays float."""
    found = [op for prefix, graph in regions(model) for op in ops(graph, prefix)]
    ranges = {op.node: _Range(op) for op in found if isinstance(op.module, ActivationQuantizer)}
    reached = {}
    layers = {
        op.node: lambda _, op=op: reached.update({op.module: True}) for op in found if isinstance(op.module, QuantLayer)
    }
    observe(model, data, {node: watcher.see for node, watcher in ranges.items()} | layers, "calibrating")
    for watcher in ranges.values():
        watcher.settle()
    for layer in reached:
        choose_steps(layer.weight_quantizer, layer.float_rows()[0])
