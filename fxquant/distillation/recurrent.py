"""Gives a solver the matrices of an LSTM or a GRU, with the moments of what each multiplies."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxquant.algorithms import WeightSolver
from fxquant.distillation.problem import Budget, LayerProblem
from fxquant.distillation.ranks import Ranks
from fxquant.formats import IntFormat, Scheme
from fxquant.nn import DynamicQuantizer, QuantRecurrent

_MOST_NOISE = 1e-3  # that a kernel's rounding of inputs may add to a product, as a share of its energy


def solve_recurrent(
    name: str,
    module: QuantRecurrent,
    inputs: Iterable[Any],
    batches: int,
    solver: WeightSolver,
    budget: Budget,
    ranks: Ranks,
) -> None:
    """Where a few loud features would leave the others no steps, the module is kept from the integer kernel."""
    problems = {key: LayerProblem(layer, layer, solver, budget, ranks.size) for key, layer in module.layers.items()}
    kernel = DynamicQuantizer(Scheme(IntFormat(8, signed=False), dynamic=True), -1)
    kernel.enabled, energies = True, torch.zeros(len(problems), 2)
    for x in inputs:
        for place, (key, given) in enumerate(module.inputs_of_layers(x)):
            problems[key].add(given, None, batches)
            weight = module.layers[key].weight
            products: list[Tensor] = [each @ weight.T for each in (given, kernel(given) - given)]
            energies[place] += torch.stack([y.float().square().sum() for y in products]).cpu()
    ranks.add_up(energies)
    module.rounds_inputs &= bool((energies[:, 1] <= _MOST_NOISE * energies[:, 0]).all())
    for key, problem in problems.items():
        problem.moments.finish(ranks.add_up)
        problem.solve(f"{name}.{key}")
