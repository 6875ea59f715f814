"""Weight steps that minimize squared error."""

import torch
from torch import Tensor

from fxquant.formats.format import SMALLEST_SCALE
from fxquant.nn import QuantLayer


def choose_steps(layer: QuantLayer, rows: Tensor, importance: Tensor | None = None) -> Tensor:
    """Search each row's step, weighing the error of each weight by `importance`. Returns each row's error."""
    quantizer = layer.weight_quantizer
    grid = quantizer.grid
    low, high = rows.amin(1).clamp(max=0), rows.amax(1).clamp(min=0)
    if quantizer.scheme.has_zero_points:
        full, zero_points = grid.fit(low, high)
    else:
        full, zero_points = torch.maximum(-low, high) / grid.peak, torch.zeros_like(low)
    if limit := quantizer.binding_pair_limit:
        full = torch.maximum(full, torch.add(*limit.pairs(rows)).abs().amax((1, 2)) / limit.most)
    if quantizer.scheme.per == "tensor":
        gains = layer.gains()
        full = gains * (full / gains).nan_to_num(0, 0).max()
    # A dead row still carries a bias, whose grid must be fine.
    is_live = full > SMALLEST_SCALE
    full = full.where(is_live, full[is_live].min() if is_live.any() else 1e-4)
    shares = {8: [1.0], 7: [1.0, 0.95, 0.9]}.get(grid.bits) or torch.linspace(1, 0.1 * grid.bits, 16).tolist()
    zero_points, found = zero_points.round(), []
    for share in shares:
        steps = rows / (full * share)[:, None]
        error = grid.snap(steps, zero_points[:, None]).sub_(steps).square_()
        found.append((error if importance is None else error.mul_(importance)).sum(1) * (full * share).square())
    errors = torch.stack(found)
    best = (errors.sum(1, keepdim=True).expand_as(errors) if (quantizer.scheme.per == "tensor") else errors).argmin(0)
    quantizer.base_steps.copy_(full * full.new_tensor(shares)[best])
    quantizer.wts_offsets.copy_(zero_points[: len(quantizer.wts_offsets)])
    quantizer.wts_scales.fill_(1)
    quantizer.corrections.zero_()
    quantizer.bias_corrections.zero_()
    quantizer.enabled = True
    return errors.gather(0, best[None])[0]
