"""Notes which nodes a model computes inside `torch.utils.checkpoint`, in either of its two variants."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import fx

from fxquant.graph.checkpointing import CHECKPOINT
from fxquant.internals.torch import checkpoints_as


def marking_checkpoints(graph: fx.Graph) -> AbstractContextManager[None]:
    """Inside, a checkpoint is a plain call, and the nodes that it adds to `graph` get its number."""
    numbers = itertools.count(1)

    @contextmanager
    def marking() -> Iterator[None]:
        count_before = len(graph.nodes)
        yield
        number = next(numbers)  # An outer checkpoint ends last, and so takes in the inner ones.
        for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - count_before):
            node.meta[CHECKPOINT] = number

    return checkpoints_as(marking)
