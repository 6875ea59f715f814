"""Gives a solver the matrices of an LSTM or a GRU, with the moments of what each matrix multiplies."""

from typing import Any

import torch

from fxquant.algorithms import WeightSolver
from fxquant.distillation.problem import Budget, LayerProblem
from fxquant.formats import IntFormat
from fxquant.formats.precision import dynamic_schemes
from fxquant.nn import DynamicQuantizer, QuantRecurrent
from fxquant.running.ranks import Ranks

_KERNEL_INPUTS = dynamic_schemes(IntFormat(8, signed=False))["-dynamic"]
"""An integer kernel for an LSTM rounds each input and each state to uint8, with one range found at run time."""
_MOST_NOISE = 1e-3  # That rounding may add this share of a product's energy, which is an SNR of 30 dB.


class RecurrentProblem:
    """A `LayerProblem` for each matrix of a module. `parts` is the number of ranks and calls that add inputs."""

    def __init__(self, module: QuantRecurrent, solver: WeightSolver, budget: Budget, parts: int) -> None:
        self._module = module
        self._problems = {
            key: LayerProblem(layer, layer, solver, budget, parts) for key, layer in module.layers.items()
        }
        self._round_as_kernel = DynamicQuantizer(_KERNEL_INPUTS, -1)
        self._round_as_kernel.enabled = True
        self._energies = torch.zeros(len(self._problems), 2)
        """For each matrix: the energy of its products, and of the error that the kernel's rounding would add."""

    def add(self, x: Any, batches: int) -> None:
        for index, (key, inputs) in enumerate(self._module.inputs_of_layers(x)):
            self._problems[key].add(inputs, None, batches)
            weight = self._module.layers[key].weight
            signal = inputs @ weight.T
            noise = (self._round_as_kernel(inputs) - inputs) @ weight.T
            self._energies[index] += torch.stack([y.float().square().sum() for y in (signal, noise)]).cpu()

    def finish(self, name: str, ranks: Ranks) -> None:
        """Where a few outlier features would leave the others no steps, the module is kept from the integer kernel."""
        ranks.add_up(self._energies)
        signals, noises = self._energies.T
        self._module.rounds_inputs *= bool((noises <= _MOST_NOISE * signals).all())
        for key, problem in self._problems.items():
            problem.finish(f"{name}.{key}", ranks)
