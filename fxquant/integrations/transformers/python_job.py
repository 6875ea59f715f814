"""Exports a call that the student's graph was not traced for, by tracing the model's Python around its layers."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, fx, nn

from fxquant.errors import ExportError, summary
from fxquant.export.job import DRAWS, ExportJob, Trial
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import ops
from fxquant.nn import ActivationQuantizer, BlockRotation, ChannelScale, Quantizer, quantizers_off
from fxquant.tracing import capture

Axes = dict[str, dict[int, str]]
"""The inputs of a file in order, each with the labels of its dynamic axes."""


class PythonJob(ExportJob):
    """Traces `python`, a module that shares the layers of `student`, and verifies the file against that module."""

    raises_beyond = True  # The file raises an error past the longest text that the model takes.

    def __init__(self, student: Captured, python: nn.Module, example: Call, inputs: Axes, outputs: list[str]) -> None:
        with running_on_a_cache():
            graph = _captured(python, example)
        info_of(graph).target = info_of(student).target
        super().__init__(
            graph, example, input_names=list(inputs), output_names=outputs, free_dims=inputs, free_batch=False
        )
        self.python = python
        self._whole = self.model

    @property
    def reference(self) -> nn.Module:
        """A part of the graph, which is exported to find a fault, has no Python of its own to compare with."""
        return self.python if self.model is self._whole else self.model


@contextmanager
def running_on_a_cache() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExportError(f"the model does not run on a cache of keys and values: {summary(error)}") from error


def trials_of(make_call: Callable[..., Call], cases: Iterable[Sequence[Any]]) -> list[Trial]:
    """A trial for each case. Its inputs come from `make_call(*case)`, and not from the example."""

    def trial(case: Sequence[Any]) -> Trial:
        return Trial({}, [lambda _: make_call(*case)] * DRAWS)

    return [trial(case) for case in cases]


def cache_argument(model: nn.Module) -> str:
    """transformers has renamed the argument."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def cache_of(keys: Sequence[Tensor], values: Sequence[Tensor]) -> Any:
    """A cache that holds these very tensors, one pair for each layer."""
    from transformers import DynamicCache

    cache: Any = DynamicCache()
    for index, pair in enumerate(zip(keys, values, strict=True)):
        cache.update(*pair, index)
        layer = cache.layers[index]
        layer.keys, layer.values = pair
        layer.get_seq_length = lambda layer=layer: layer.keys.shape[-2]  # Its own branches on an empty cache.
    return cache


def _captured(python: nn.Module, example: Call) -> Captured:
    enabled = {path for path, module in python.named_modules() if isinstance(module, Quantizer) and module.enabled}
    with quantizers_off(python):  # The float model is far quicker to run.
        graph = capture(python, example)
    for path in enabled:
        vars(graph.get_submodule(path))["enabled"] = True
    for _, region in regions(graph):  # Layers that share an input have each been given its quantizer.
        first: dict[Any, fx.Node] = {}
        for op in ops(region):
            if not isinstance(op.module, (ActivationQuantizer, BlockRotation, ChannelScale)):
                continue
            same = first.setdefault((op.module, op.node.args), op.node)
            if same is not op.node:
                op.node.replace_all_uses_with(same)
                region.graph.erase_node(op.node)
        region.recompile()
    return graph
