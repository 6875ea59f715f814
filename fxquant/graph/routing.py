"""How tokens reach the experts of a mixture, and how the experts' results come together.

A `routing` is a matrix `[tokens, experts]` with the weight of each expert for each token. It is 0 where a token is
not sent. The layers between a `Dispatch` and its `Combine` are ordinary ones.

Inside fxquant's own jobs every expert runs on every token, and `Combine` drops what was not asked for. So an expert
that few tokens reach is still calibrated on many, and a row is the same token in the student and in the teacher, even
where those two route otherwise. A trace also takes that form, since no size in it depends on the values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from fxquant.graph.nodes import Leaf
from fxquant.graph.state import is_isolated
from fxquant.internals.patching import holding

_IS_AS_DEPLOYED: ContextVar[bool] = ContextVar("routes_as_deployed", default=False)


@contextmanager
def routing_as_deployed() -> Iterator[None]:
    """Inside, an expert gets only its own tokens even in a job. A dynamic range depends on which tokens those are."""
    with holding(_IS_AS_DEPLOYED, True):
        yield


def runs_every_token() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or (is_isolated() and not _IS_AS_DEPLOYED.get())


def _tokens_of(routing: Tensor, expert: int) -> Tensor:
    """An idle expert gets the first token, whose result is dropped, since many ops refuse an empty tensor."""
    tokens = routing[:, expert].nonzero()[:, 0]
    return tokens if len(tokens) else tokens.new_zeros(1)


def _weighted(y: Tensor, weights: Tensor) -> Tensor:
    """A product alone would let an overflow through, on a token that the expert was not meant to see."""
    return torch.where(weights != 0, y * weights, 0).to(y.dtype)


class Dispatch(Leaf):
    """The rows of `x` that one expert takes."""

    def forward(self, x: Tensor, routing: Tensor, expert: int) -> Tensor:
        if runs_every_token():
            return x.clone()  # An expert may write to its input.
        return x[_tokens_of(routing, expert)]


class Combine(Leaf):
    """`total` plus one expert's weighted result `y`, at the rows of that expert's tokens."""

    def forward(self, total: Tensor, y: Tensor, routing: Tensor, expert: int) -> Tensor:
        weights = routing[:, expert, None]
        if runs_every_token():
            return total + _weighted(y.to(total.dtype), weights)
        tokens = _tokens_of(routing, expert)
        return total.index_add(0, tokens, _weighted(y.to(total.dtype), weights[tokens]))
