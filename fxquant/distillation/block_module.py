"""One block of a student as a module, for a training loop of the user's own."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.distillation.blocks import after_layers
from fxquant.distillation.job import Block
from fxquant.errors import DataError
from fxquant.graph.analysis import Segment, Values
from fxquant.graph.module import Captured, Scope, fetch
from fxquant.graph.trees import map_tensors, tensors_in
from fxquant.internals.torch import child_dict
from fxquant.running.outputs import Outputs, kv_cache_nodes


class BlockFunction:
    """What a block reads and gives. `first_values` are those that are alive before it, on any one batch."""

    def __init__(self, graph: Captured, block: Block, outputs: Outputs, first_values: Values) -> None:
        nodes = [op.node for op in block.ops if op.node.op != "placeholder"]
        self._graph = graph
        self._outputs = outputs if nodes[-1].op == "output" else None
        self._segment = Segment(nodes, outputs.nodes)
        self._compared = [node.name for node in sorted(after_layers(block.ops) - kv_cache_nodes(graph))]

        read = {source for node in nodes for source in node.all_input_nodes}
        if self._outputs:
            read.update(outputs.nodes)
        self.paths = {str(node.target) for node in (*nodes, *read) if node.op == "get_attr"}
        """The paths in the graph of all that the block calls and fetches."""
        self.paths.update(str(node.target) for node in nodes if node.op == "call_module")

        earlier = [node for node in sorted(read.difference(nodes)) if node.op != "get_attr"]
        settings = [node for node in earlier if _is_setting(node, first_values[node.name])]
        self._settings = {node.name: first_values[node.name] for node in settings}
        self.input_names = [node.name for node in earlier if node not in settings]

        own_names = {node.name for node in nodes}
        self._writes_to_inputs = any(not own_names.issuperset(op.written_bases) for op in block.ops)

    def inputs_among(self, values: Values) -> Any:
        return _lone_or_tuple([values[name] for name in self.input_names])

    def results_among(self, values: Values) -> Any:
        """The float tensors that later blocks read. The last block gives those by which the graph is judged."""
        if self._outputs:
            return _lone_or_tuple(list(self._outputs.among(values, in_full=True).values()))
        alive = [values[name] for name in self._compared if name in values]
        return _lone_or_tuple([x for x in tensors_in(alive) if x.is_floating_point()])

    def __call__(self, inputs: tuple[Any, ...]) -> Any:
        if self._writes_to_inputs:  # Unlike clones, deep copies still share the memory that the inputs shared.
            inputs = copy.deepcopy(map_tensors(Tensor.detach, inputs))
        values = self._settings | dict(zip(self.input_names, inputs, strict=True))
        return self.results_among(self._segment.run(self._graph, values))

    def member(self, path: str) -> Any:
        return fetch(self._graph, path)


class BlockModule(nn.Module):
    """It holds the student's own modules and parameters, under their names there. Training it trains the student."""

    def __init__(self, function: BlockFunction) -> None:
        super().__init__()
        self._function = function
        for path in _outermost(function.paths):
            self._hold(path, function.member(path))

    def forward(self, *inputs: Any) -> Any:
        """Several inputs may come as one tuple, as they lie in the block's batches, or one by one."""
        names = self._function.input_names
        if len(inputs) == 1 and len(names) != 1 and isinstance(inputs[0], tuple | list):
            inputs = tuple(inputs[0])
        if len(inputs) != len(names):
            raise DataError(f"this block takes the {len(names)} inputs {names}, but was given {len(inputs)}")
        return self._function(inputs)

    def _hold(self, path: str, member: Any) -> None:
        if not isinstance(member, nn.Module | nn.Parameter):
            return
        *parents, name = path.split(".")
        holder: nn.Module = self
        for parent in parents:
            holder = child_dict(holder).setdefault(parent, Scope())
        if isinstance(member, nn.Module):
            child_dict(holder)[name] = member
        else:
            holder.register_parameter(name, member)


def _is_setting(node: fx.Node, value: Any) -> bool:
    """Whether the value is the same on all batches. The graph has fixed each argument that holds no tensor."""
    if node.op == "placeholder":
        return not tensors_in(value)
    return isinstance(value, torch.dtype | torch.device)


def _outermost(paths: Iterable[str]) -> list[str]:
    """Without those that lie inside another, as a weight does in its layer."""
    found = sorted(paths)
    return [path for path in found if not any(path.startswith(f"{other}.") for other in found)]


def _lone_or_tuple(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)
