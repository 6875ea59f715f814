"""The steps of equalization, in their order."""

from contextlib import closing

import torch

from fxquant.equalization.factors import choose_factors, drop_idle_gates
from fxquant.equalization.finding import find_sites
from fxquant.equalization.sensitivity import measure_sites
from fxquant.equalization.sites import Site, insert_modules
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import ops
from fxquant.nn import quantizers_off
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache
from fxquant.running.extremes import can_stand_for_values
from fxquant.running.float_runs import calls_by_graph
from fxquant.running.paired import stateless
from fxquant.targets import Target


@torch.no_grad()
def equalize(model: Captured, data: Batches | None, target: Target) -> None:
    """Even out the channels in each graph of `model`. Without data, all factors stay one."""
    sites_by_graph: dict[Captured, list[Site]] = {}
    for _, graph in regions(model):
        if sites := find_sites(graph, target):
            sites_by_graph[graph] = sites
    if data and sites_by_graph:
        _fit_factors(model, data.for_ranges(model), target, sites_by_graph)
    for graph, sites in sites_by_graph.items():
        insert_modules(graph, sites)


def _fit_factors(model: Captured, data: Batches, target: Target, sites_by_graph: dict[Captured, list[Site]]) -> None:
    """Set each site's factors. A site that is given up for speed leaves `sites_by_graph`."""
    with closing(Cache()) as cache, quantizers_off(model), stateless(model):
        for _, graph, calls in calls_by_graph(model, data, cache):
            if graph not in sites_by_graph:
                continue
            sites = sites_by_graph[graph]
            # The ranges of a model with one graph can come from the same pass, which spares Calibrate its own.
            for_ranges = graph is model and len(regions(model)) == 1 and can_stand_for_values(ops(graph))
            tensors, peak_pass = measure_sites(graph, sites, calls, data.read_for(model), graph is model, for_ranges)
            choose_factors(sites, tensors)
            if target.noise_for_speed:
                sites_by_graph[graph] = drop_idle_gates(sites, tensors, target.noise_for_speed)
            if for_ranges:
                data.leave_extremes(peak_pass.after_equalizing(calls))
