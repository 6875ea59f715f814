"""Guards on the sizes with which the values of a quantized constant grow."""

import operator

import torch
from torch import fx

from fxquant.graph import nodes
from fxquant.graph.dataflow import readers
from fxquant.graph.fixed import is_fixed, value_on_example
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import Op
from fxquant.targets.matching import arguments_of, is_number

_BOUNDED = ("sin", "cos", "tanh", "sigmoid", "softmax", "Embedding", "quant_embedding", "embedding")
"""The results of these ops do not grow with their inputs."""
_MAKES_VALUES_OF_NUMBERS = ("arange", "tensor", "as_tensor", "scalar_tensor", *kinds_with(Trait.ARITHMETIC))


def guard_growing_constants(found: list[Op]) -> None:
    """Make the graph raise at any size for which a quantized constant, such as a grid of anchors, has other values.

    Its range, and the ranges after it, would clip those values without a word.
    """
    behind: dict[fx.Node, list[fx.Node]] = {}  # For each fixed tensor, the sizes with which its values grow.
    guarded: set[fx.Node] = set()
    for each in found:
        if is_fixed(each):
            sizes = _sizes_behind(each, behind)
            behind[each.node] = sizes
            for node in list(behind) if each.writes_in_place else ():
                if not each.written_bases.isdisjoint(each.at(node).bases):
                    behind[node] = behind[node] + sizes
        elif each.kind == "quantize" and readers(each.node):
            for size in behind.get(each.node.all_input_nodes[0], ()):
                if size not in guarded:
                    _guard_size(each.at(size), each.at(each.node.all_input_nodes[0]))
                    guarded.add(size)


def _sizes_behind(found: Op, behind: dict[fx.Node, list[fx.Node]]) -> list[fx.Node]:
    holds_no_tensor = not found.bases and not found.writes_in_place
    if found.kind in _BOUNDED or found.dtype == torch.bool or holds_no_tensor:
        return []
    sources = found.node.all_input_nodes
    if found.kind in ("getitem", "gather", "index_select"):  # An index picks values, and is not among them.
        sources = sources[:1]
    sizes = [size for source in sources for size in behind.get(source, ())]
    if found.kind in _MAKES_VALUES_OF_NUMBERS:
        sizes += [source for source in sources if _is_size(found.at(source))]
    elif found.kind == "cumsum":
        sizes.append(found.node)
    elif found.kind in ("full", "linspace"):
        values = found.node.args[1:2] if found.kind == "full" else found.node.args[:2]
        sizes += [each for each in values if isinstance(each, fx.Node) and _is_size(found.at(each))]
    return list(dict.fromkeys(sizes))


def _is_size(found: Op) -> bool:
    return found.shape is None and not found.is_constant and is_number(value_on_example(found))


def _guard_size(size: Op, constant: Op) -> None:
    """`size` is a number, or a running sum, which grows with its own length."""
    graph, node, value = size.node.graph, size.node, value_on_example(size)
    message = (
        f"the values of `{constant.name}` grow with the size of the input, and the student has ranges only for the "
        "example's size; quantize the model with an example and data of this size"
    )
    with graph.inserting_before(size.node.next):
        if size.shape is not None:
            axis = arguments_of(size, "input", "dim")[1]
            node, value = graph.call_method("size", (node, axis)), size.shape[axis]
        holds = graph.call_function(operator.eq, (node, value))
        graph.call_function(nodes.guard, (holds, message)).meta["only_checks"] = False
