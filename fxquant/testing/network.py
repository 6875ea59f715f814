"""A generated network is its source code, so a failing example can be pasted into a file and run."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.state import isolated
from fxquant.graph.trees import tensors_in

_TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn

{helpers}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
{init}

    def forward(self, {parameters}):
{forward}


torch.manual_seed({seed})
model = Net().eval()
inputs = {inputs}
"""
_TRAINED = """
def trained(norm):
    if hasattr(norm, 'running_mean'):
        norm.running_mean.normal_(0.0, 0.3)
        norm.running_var.uniform_(0.2, 0.7)
    if norm.weight is not None:
        norm.weight.data.uniform_(0.7, 1.6)
    if getattr(norm, 'bias', None) is not None:
        norm.bias.data.normal_(0.1, 0.3)
    return norm

"""


def _as_method_body(lines: list[str]) -> str:
    return "\n".join(" " * 8 + line for line in lines)


def _source(init: list[str], forward: list[str], parameters: str, inputs: str, seed: int, helpers: str = "") -> str:
    init_text = _as_method_body(init)
    if "trained(" in init_text:
        helpers += _TRAINED
    return _TEMPLATE.format(
        helpers=helpers,
        init=init_text,
        parameters=parameters,
        forward=_as_method_body(forward),
        seed=seed,
        inputs=inputs,
    )


@dataclass(frozen=True)
class Network:
    """A generated network, kept as Python `source` that defines `model` and a tuple `inputs`.

    The source is executed, so never make a `Network` of code that you do not trust.
    """

    source: str

    @staticmethod
    def from_lines(init: list[str], forward: list[str], shape: tuple[int, ...], seed: int = 0) -> "Network":
        """From the statements of `__init__` and of `forward(self, x)`. `trained(norm)` gives a norm statistics."""
        return Network(_source(init, forward, "x", f"(torch.randn{shape},)", seed))

    @staticmethod
    def with_sample(init: list[str], forward: list[str], parameters: str, sample: str, seed: int = 0) -> "Network":
        """Like `from_lines`, for other inputs than one of noise. `sample` is the source of `def sample(size)`."""
        return Network(_source(init, forward, parameters, "sample(2)", seed, helpers=sample))

    @cached_property
    def _namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = {"__name__": "generated_network"}
        with isolated():
            exec(compile(self.source, "<generated network>", "exec"), namespace)
        return namespace

    @property
    def model(self) -> nn.Module:
        """The module that the source defines."""
        return self._namespace["model"]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """Example arguments for `model`."""
        return self._namespace["inputs"]

    def batches(self, count: int = 4, size: int = 8, seed: int = 1) -> list[tuple[Tensor, ...]]:
        """`count` seeded batches of `size` samples: normal noise, unless the source defines `sample(size)`."""
        if "sample" in self._namespace:
            with isolated(seed):
                return [self._namespace["sample"](size) for _ in range(count)]
        generator = torch.Generator().manual_seed(seed)
        return [tuple(torch.randn(size, *x.shape[1:], generator=generator) for x in self.inputs) for _ in range(count)]

    def __repr__(self) -> str:
        is_plain = '"' not in self.source and "\\" not in self.source
        return f'Network("""\n{self.source}""")' if is_plain else f"Network({self.source!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis prints an example through this method."""
        printer.text(repr(self))


def output_shape(network: Network) -> tuple[int, ...] | None:
    """The shape of the first output. None if the network raises an error, or an output is empty or not finite."""
    with unless_out_of_memory(), torch.no_grad():
        outputs = tensors_in(network.model(*(x.clone() for x in network.inputs)))
        if all(y.numel() and y.isfinite().all() for y in outputs):
            return tuple(outputs[0].shape)
    return None
