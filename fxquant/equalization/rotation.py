"""Evens out the channels of each tensor that is rounded to a narrow block format.

A block's scale follows its largest value, so one outlier costs its neighbours their steps. A `BlockRotation` ahead of
the quantizer centres the channels, shares their differences in size with the weights, and mixes them.
"""

import copy
import itertools
import math
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from fxquant.algorithms.moments import are_usual
from fxquant.algorithms.solvers import LEFT_BY_DISTILLATION
from fxquant.formats import E8M0, ExponentFormat, Scheme
from fxquant.graph.dataflow import readers
from fxquant.graph.editing import Editor
from fxquant.graph.layers import Geometry, widened
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.nn import BlockQuantizer, BlockRotation, QuantLayer
from fxquant.running.batches import Batches, share_of
from fxquant.running.float_runs import observe
from fxquant.running.ranks import Ranks

_SHARE_OF_BATCHES = 0.5  # Means and variances need less data than peaks do.
_TRIAL_TOKENS = 256  # So many tokens or pixels of each tensor are kept, to try the rotations on.
_WIDEST = 32  # A rotation takes this many multiplications for each value, at most.
_LEAST_GAIN = 1.1  # A rotation takes time, so it must divide the noise by this.
_FLOOR = 0.05  # A channel counts with this share of the median's energy added, since it may wake up on other data.


@torch.no_grad()
def rotate_blocks(model: Captured, data: Batches) -> None:
    """Put a `BlockRotation` ahead of each narrow block quantizer whose layers gain by it."""
    calls = Counter(op.module for op in all_ops(model))
    batches = share_of(range(len(data.calls(model))), _SHARE_OF_BATCHES)
    kept_per_batch = math.ceil(_TRIAL_TOKENS / max(1, len(batches)))
    sites_by_graph = {
        graph: [_Site(op, kept_per_batch) for op in ops(graph) if _can_be_rotated(op, calls)]
        for _, graph in regions(model)
    }
    watchers = {site.quantizer.node: site.see for sites in sites_by_graph.values() for site in sites}
    if not watchers:
        return
    observe(model, data.part(model, batches), watchers, "measuring channels")
    for graph, sites in sites_by_graph.items():
        chosen = {site: rotation for site in sites if (rotation := site.best_rotation(data.ranks))}
        if chosen:
            editor = Editor(graph)
            for site, rotation in chosen.items():
                site.insert(rotation, editor)
            editor.finish()


def _can_be_rotated(op: Op, calls: Counter[object]) -> bool:
    """From 8 bits on, a block has steps enough for its small values too."""
    if not isinstance(op.module, BlockQuantizer) or op.module.enabled or op.module.scheme.bits >= 8:
        return False
    layers = [op.at(node).module for node in readers(op.node)]
    return all(isinstance(layer, QuantLayer) and calls[layer] == 1 and _is_untouched(layer) for layer in layers)


def _is_untouched(layer: QuantLayer) -> bool:
    """A rotation would fill in the zeros of a pruned layer, and a tied embedding could not read the rotated codes."""
    is_free = not layer.is_tied and layer.pruned() is None and not layer.weight_quantizer.enabled
    return is_free and layer.rotation is None and bool((layer.input_factors == 1).all())


def column_energies(geometry: Geometry, rows: Tensor) -> Tensor:
    """For each input channel, the sum of the squares of the weights that read it."""
    by_group = rows.square().view(geometry.groups, -1, geometry.in_channels // geometry.groups)
    return by_group.sum(1).flatten()


def _floored(energies: Tensor) -> Tensor:
    live = energies[energies > 0]
    return energies + (_FLOOR * live.median() if len(live) else 1)


def _for_even_blocks(scheme: Scheme) -> Scheme:
    """Where a block's values are of like size, the standard's scale clips several, and so shrinks the whole tensor."""
    return replace(scheme, scale_format=ExponentFormat(rounds_peak=True)) if scheme.scale_format == E8M0 else scheme


class _Site:
    """A block quantizer, the layers that read it, and what the data has shown of its input."""

    def __init__(self, quantizer: Op, kept_per_batch: int) -> None:
        self.quantizer = quantizer
        self._layers: list[Op] = [quantizer.at(node) for node in readers(quantizer.node)]
        self._geometries: list[Geometry] = [op.module.geometry for op in self._layers]
        self._kept_per_batch = kept_per_batch
        self._tokens: list[Tensor] = []
        # The sums lie on the CPU, because some GPUs have no float64.
        self._sums = torch.zeros(3, self._geometries[0].in_channels, dtype=torch.float64)
        """Sums of each channel's values to the powers 0, 1 and 2."""

    def see(self, x: Tensor) -> None:
        geometry = self._geometries[0]
        tokens = widened(x).movedim(geometry.channel_axis, -1).reshape(-1, geometry.in_channels)
        tokens = tokens[are_usual(geometry, tokens)]
        if not len(tokens):
            return
        variance, mean = (each.cpu().double() for each in torch.var_mean(tokens, 0, correction=0))
        self._sums += len(tokens) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        picked = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(len(self._tokens)))
        self._tokens.append(tokens[picked[: self._kept_per_batch]].cpu())

    def best_rotation(self, ranks: Ranks) -> BlockRotation | None:
        """The candidate that leaves the least noise in the layers' outputs, or None if none is worth its time."""
        ranks.add_up(self._sums)
        seen = list(itertools.chain.from_iterable(ranks.gather(self._tokens)))
        self._tokens = []
        if not seen or not self._sums.isfinite().all():
            return None
        weights = [op.module.float_rows() for op in self._layers]
        tokens = torch.cat(seen).to(weights[0][0])
        ones = tokens.new_ones(tokens.shape[1])
        scheme = self.quantizer.module.scheme
        best = None
        least = self._noise(BlockRotation(0 * ones, ones, 1, -1), scheme, tokens, weights) / _LEAST_GAIN
        for candidate in self._candidates([rows for rows, _ in weights]):
            noise = self._noise(candidate, _for_even_blocks(scheme), tokens, weights)
            if noise < least:
                best, least = candidate, noise
        if best is not None:
            best.axis = self._geometries[0].channel_axis
        return best

    def _candidates(self, matrices: list[Tensor]) -> list[BlockRotation]:
        """Centring and mixing both fill in the zeros of a sparse tensor, which round exactly. So each is optional.

        A block's noise goes with `Σ x² / f² · Σ w² f²`, which is least for the factors `f⁴ = x² / w²`.
        """
        mean, mean_square = self._sums[1:] / self._sums[0]
        of_weights = torch.stack(list(map(column_energies, self._geometries, matrices))).sum(0)
        choices = [(torch.zeros_like(mean), mean_square)]
        # The zeros that pad a conv's input would stand for the offsets.
        if not any(geometry.is_transposed or any(geometry.padding) for geometry in self._geometries):
            choices.append((mean, (mean_square - mean.square()).clamp(min=0)))
        widest = math.gcd(_WIDEST, *(geometry.in_channels // geometry.groups for geometry in self._geometries))
        candidates = []
        for (offsets, energies), size in itertools.product(choices, sorted({1, widest})):
            factors = (_floored(energies).to(of_weights) / _floored(of_weights)) ** 0.25
            candidates.append(BlockRotation(offsets.to(factors), factors / factors.median(), size, -1))
        return candidates

    def _noise(
        self, rotation: BlockRotation, inputs: Scheme, tokens: Tensor, weights: list[tuple[Tensor, Tensor]]
    ) -> float:
        """The variance that rounding the input and the weights adds to the layers' outputs."""
        rotated = rotation(tokens)
        input_errors = (inputs.round(rotated) - rotated).square().mean(0)
        variances = rotated.var(0, correction=0)
        noise = 0.0
        for op, (rows, bias) in zip(self._layers, weights, strict=True):
            geometry, scheme = op.module.geometry, op.module.precision.weight_scheme
            rows, _ = rotation.absorbed(geometry, rows, bias)
            noise += float(input_errors @ column_energies(geometry, rows))
            if scheme.scale_format:
                weight_errors = column_energies(geometry, scheme.round(rows) - rows)
                noise += LEFT_BY_DISTILLATION * float(variances @ weight_errors)
        return noise

    def insert(self, rotation: BlockRotation, editor: Editor) -> None:
        self.quantizer.module.scheme = _for_even_blocks(self.quantizer.module.scheme)
        for op in self._layers:
            op.module.input_rotation = copy.deepcopy(rotation).train(op.module.training)
        path = editor.add(rotation, f"{self._layers[0].path}_rotation")
        editor.insert_after(self.quantizer.operands[0], path, [self.quantizer.node])
