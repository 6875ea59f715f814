"""Times fxquant's patterns beside torch.fx's, on graphs of 100 to 10,000 nodes: `python -m benchmarks.matching`.

The graph is a row of `silu(x) * tanh(x) + x`, and the pattern is `silu(a) * b`. Each figure is the least CPU time of
several runs on a fresh graph. Within that time both sides trace the pattern and generate the result's code. Neither
runs the graph.
"""

import argparse
import copy
import gc
import operator
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher

from fxquant import Leaf
from fxquant.graph.module import Captured
from fxquant.passes import Rewrite
from fxquant.passes.base import adopt
from fxquant.patterns import Pattern, find_matches, like, linear, optional, repeat, rewrite, rule
from fxquant.patterns import op as operation

NODES_IN_A_BLOCK = 4
OPTIONALS = 16


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return F.silu(a) * b


def fused(a: Tensor, b: Tensor) -> Tensor:
    return swiglu(a, b)


fx.wrap("fused")


class Fused(Leaf):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return swiglu(a, b)


def blocks(nodes: int) -> fx.GraphModule:
    def forward(x: Tensor) -> Tensor:
        for _ in range(nodes // NODES_IN_A_BLOCK):
            x = swiglu(x, torch.tanh(x)) + x
        return x

    return fx.symbolic_trace(forward)


def relus(nodes: int) -> fx.GraphModule:
    return fx.symbolic_trace(nn.Sequential(*[nn.ReLU() for _ in range(nodes)]))


def milliseconds(function: Callable[[Any], int], build: Callable[[], Any], expected: int, runs: int) -> float:
    times = []
    for _ in range(runs):
        graph = build()
        gc.collect()
        start = time.process_time()
        count = function(graph)
        times.append(time.process_time() - start)
        assert count == expected, f"{count} matches, not {expected}"
    return 1000 * min(times)


def our_replacing(graph: Captured) -> int:
    rewrite(graph, rule(like(swiglu))(lambda a, b: Fused()))
    return len(graph.graph.find_nodes(op="call_module"))


def our_replacing_in_a_copy(graph: Captured) -> int:
    result = Rewrite(rule(like(swiglu))(lambda a, b: Fused()))(graph)
    return len(result.graph.find_nodes(op="call_module"))


def torch_replacing(graph: fx.GraphModule) -> int:
    return len(fx.replace_pattern(graph, swiglu, lambda a, b: fused(a, b)))


def torch_replacing_in_a_copy(graph: fx.GraphModule) -> int:
    return torch_replacing(copy.deepcopy(graph))


def editing_by_hand(graph: fx.GraphModule) -> int:
    """The same edits with no pattern and no checks: the least that a rewriter which uses torch.fx can take."""
    products = graph.graph.find_nodes(op="call_function", target=operator.mul)
    for product in products:
        act, other = product.all_input_nodes
        with graph.graph.inserting_before(product):
            product.replace_all_uses_with(graph.graph.call_function(fused, (act.args[0], other)))
        graph.graph.erase_node(product)
        graph.graph.erase_node(act)
    graph.recompile()
    return len(products)


def our_finding(graph: fx.GraphModule) -> int:
    return len(find_matches(graph, like(swiglu)))


def torch_finding(graph: fx.GraphModule) -> int:
    return len(SubgraphMatcher(fx.symbolic_trace(swiglu).graph).match(graph.graph))


def missing(graph: fx.GraphModule) -> int:
    """Patterns that fit a row of ReLUs in many ways, and then fail."""
    optionals: Pattern = linear
    for _ in range(OPTIONALS):
        optionals = optionals >> optional(operation(nn.ReLU))
    return len(find_matches(graph, [optionals, linear >> repeat(operation(nn.ReLU))]))


TASKS = [
    ("find: `find_matches`, `SubgraphMatcher`", our_finding, torch_finding),
    ("in place: `rewrite`, `replace_pattern`", our_replacing, torch_replacing),
    ("in a copy: `Rewrite`, `deepcopy` and `replace_pattern`", our_replacing_in_a_copy, torch_replacing_in_a_copy),
    ("`Rewrite`, `replace_pattern` in place", our_replacing_in_a_copy, torch_replacing),
    ("the edits alone, by hand, `replace_pattern`", editing_by_hand, torch_replacing),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[100, 1000, 10000])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print("| Nodes | Task | fxquant, ms | torch.fx, ms | Ratio |\n|---|---|---|---|---|")
    for nodes in options.nodes:
        for task, our_side, their_side in TASKS:
            count = nodes // NODES_IN_A_BLOCK
            ours = milliseconds(our_side, lambda n=nodes: adopt(blocks(n)), count, options.runs)
            theirs = milliseconds(their_side, lambda n=nodes: blocks(n), count, options.runs)
            print(f"| {nodes} | {task} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |")
        ours = milliseconds(missing, lambda n=nodes: relus(n), 0, runs=1)
        print(f"| {nodes} | miss with {OPTIONALS} optionals and a repeat | {ours:.1f} | | |")


if __name__ == "__main__":
    main()
