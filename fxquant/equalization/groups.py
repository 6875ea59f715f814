"""Scales the input channels of Linears whose weights lie in groups, as in AWQ (Lin et al.).

A large input magnifies the rounding error of its weights. Dividing it makes those weights larger, so that they get more
of their group's steps. It also spares the other inputs, where a runtime's kernel rounds the input by groups too.
"""

from collections import Counter

import torch
from torch import Tensor, fx

from fxquant.algorithms.moments import with_outliers_shrunk
from fxquant.equalization.rotation import column_energies
from fxquant.graph.dataflow import overwritten_nodes, readers
from fxquant.graph.editing import Editor
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured, regions
from fxquant.graph.neighbors import by_input
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.nn import ChannelScale, QuantLayer
from fxquant.running.batches import Batches
from fxquant.running.float_runs import observe
from fxquant.running.portions import Portion, part_of

_MEASURED = Portion(positions=1000, samples=8, sequences=4)  # The large channels are the same in nearly every text.
_INPUT_FLOOR = 1.0  # A channel counts with the median's energy added, since it may wake up on other data.
_WEIGHT_FLOOR = 0.05


@torch.no_grad()
def balance_groups(model: Captured, data: Batches) -> None:
    calls = Counter(op.module for op in all_ops(model))
    sites_by_graph = {graph: _find_sites(graph, calls) for _, graph in regions(model)}
    watchers = {site.source.node: site.see for sites in sites_by_graph.values() for site in sites}
    if not watchers:
        return
    observe(model, part_of(data, model, _MEASURED), watchers, "measuring channels")
    for graph, sites in sites_by_graph.items():
        if not sites:
            continue
        editor = Editor(graph)
        for site in sites:
            data.ranks.add_up(site.energies)
            if site.energies.isfinite().all() and site.energies.any():
                site.divide(site.best_factors(), editor, calls)
        editor.finish()


def _find_sites(graph: Captured, calls: Counter[object]) -> list["_Site"]:
    found = by_input(op for op in ops(graph) if _is_linear_in_groups(op, calls) and len(op.shape or ()) > 2)
    overwritten = overwritten_nodes(graph) if found else set()
    return [_Site(layers, overwritten) for node, layers in found.items() if node not in overwritten]


def _is_linear_in_groups(op: Op, calls: Counter[object]) -> bool:
    layer = op.module
    if not isinstance(layer, QuantLayer) or layer.geometry.kernel or calls[layer] > 1:
        return False
    is_untouched = not layer.weight_quantizer.enabled and bool((layer.input_factors == 1).all())
    return layer.precision.is_weight_only_in_groups and is_untouched


class _Site:
    """The Linears that read one tensor, and the energy of each of its channels."""

    def __init__(self, layers: list[Op], overwritten: set[fx.Node]) -> None:
        self._layers, self._overwritten = layers, overwritten
        self._geometry = layers[0].module.geometry
        self.source = layers[0].at(layers[0].operands[0])
        self.energies = torch.zeros_like(layers[0].module.input_factors)

    def see(self, x: Tensor) -> None:
        tokens = widened(x).reshape(-1, self._geometry.in_channels)
        self.energies += with_outliers_shrunk(self._geometry, tokens).square().sum(0)

    def best_factors(self) -> Tensor:
        """A group's noise goes with `Σ x² / f² · Σ w² f²`, which is least for `f⁴ = x² / w²`."""
        of_layers = [column_energies(op.module.geometry, op.module.float_rows()[0]) for op in self._layers]
        of_weights = torch.stack(of_layers).sum(0)
        factors = (_relative(self.energies, _INPUT_FLOOR) / _relative(of_weights, _WEIGHT_FLOOR)) ** 0.25
        return factors / factors.median()

    def divide(self, factors: Tensor, editor: Editor, calls: Counter[object]) -> None:
        for op in self._layers:
            op.module.input_factors *= factors
        if producer := self._gated_linear(calls):
            producer.module.output_factors *= factors
            return
        scale = editor.add(ChannelScale(factors), f"{self._layers[0].path}_balancing")
        editor.insert_after(self.source.node, scale, [op.node for op in self._layers])

    def _gated_linear(self, calls: Counter[object]) -> Op | None:
        """In `down(act(gate(x)) * up(x))`, the scales of `up` take the factors, and so save the file a product."""
        source = self.source
        if source.kind != "mul" or source.writes_in_place or len(readers(source.node)) > len(self._layers):
            return None
        if len(source.node.all_input_nodes) != 2:
            return None
        for op in map(source.at, source.node.all_input_nodes):
            is_unshared = len(readers(op.node)) == 1 and op.node not in self._overwritten and calls[op.module] == 1
            if is_unshared and _has_free_rows(op) and op.shape == source.shape:
                return op
        return None


def _has_free_rows(op: Op) -> bool:
    layer = op.module
    if not isinstance(layer, QuantLayer) or layer.geometry.kernel or layer.is_tied:
        return False
    return layer.precision.is_weight_only_in_groups and not layer.weight_quantizer.enabled


def _relative(energies: Tensor, floor: float) -> Tensor:
    live = energies[energies > 0]
    return energies / live.median() + floor if len(live) else torch.ones_like(energies)
