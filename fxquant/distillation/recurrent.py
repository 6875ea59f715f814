"""Gives a solver the matrices of an LSTM or a GRU, with the moments of what each multiplies."""

from typing import Any

import torch
from torch import Tensor

from fxquant.algorithms import WeightSolver
from fxquant.distillation.problem import Budget, LayerProblem
from fxquant.nn import DynamicQuantizer, QuantRecurrent
from fxquant.running.ranks import Ranks
from fxquant.runtimes.onnxruntime.table import BY_INPUT

_MOST_NOISE = 1e-3  # that a kernel's rounding of inputs may add to a product, as a share of its energy


class RecurrentProblem:
    """`parts` is the number of ranks and calls that add inputs."""

    def __init__(self, module: QuantRecurrent, solver: WeightSolver, budget: Budget, parts: int) -> None:
        self._module, self._kernel = module, DynamicQuantizer(BY_INPUT, -1)
        self._problems = {
            key: LayerProblem(layer, layer, solver, budget, parts) for key, layer in module.layers.items()
        }
        self._kernel.enabled, self._energies = True, torch.zeros(len(self._problems), 2)

    def add(self, x: Any, batches: int) -> None:
        for place, (key, given) in enumerate(self._module.inputs_of_layers(x)):
            self._problems[key].add(given, None, batches)
            weight = self._module.layers[key].weight
            products: list[Tensor] = [each @ weight.T for each in (given, self._kernel(given) - given)]
            self._energies[place] += torch.stack([y.float().square().sum() for y in products]).cpu()

    def finish(self, name: str, ranks: Ranks) -> None:
        """Where a few loud features would leave the others no steps, the module is kept from the integer kernel."""
        ranks.add_up(self._energies)
        signals, noises = self._energies.T
        self._module.rounds_inputs &= bool((noises <= _MOST_NOISE * signals).all())
        for key, problem in self._problems.items():
            problem.finish(f"{name}.{key}", ranks)
