"""The pass that tells placement which outputs of a streaming model are its next inputs."""

import operator

from torch import fx

from fxquant.errors import ModelError
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op
from fxquant.passes.base import Pass
from fxquant.placement.state import returned_tensors
from fxquant.running.streams import Streams


class MarkStates(Pass, tends_shapes=True):
    """Record which outputs of a streaming model are its next inputs, so that each pair shares a scale."""

    def __init__(self, data: Streams) -> None:
        self.data = data

    def apply(self, model: Captured) -> Captured:
        feedback = self.data.feedback(model)
        if model.is_opaque:  # Its own Python holds the state, in float.
            return model
        returned = list(returned_tensors(Op(model, model.graph.output_node())))
        if len(returned) != len(feedback.output_names):
            raise ModelError("the state cannot be found among the graph's outputs; let the model return plain tensors")
        states = {}
        for placeholder in model.graph.find_nodes(op="placeholder"):
            if fed := feedback.fed_by.get(str(placeholder.target)):
                for index, node in _tensors_of(Op(model, placeholder)).items():
                    states[node.name] = feedback.output_names.index(fed[index])
        info_of(model).states = states
        return model


def _tensors_of(argument: Op) -> dict[int, fx.Node]:
    """The nodes of an argument's tensors, by their places in it."""
    if argument.shape is not None:
        return {0: argument.node}
    unpacked = [user for user in argument.node.users if argument.at(user).kind == "unpack"]
    parts = [part for node in unpacked for part in node.users if part.target is operator.getitem]
    return {part.args[1]: part for part in parts}  # type: ignore[misc]
