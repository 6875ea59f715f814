"""Hypothesis strategies for networks. Every choice shrinks toward leaving something out."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from torch import Tensor, nn

from fxquant.graph.state import isolated
from fxquant.patterns import Pattern, Rule
from fxquant.testing.builder import RANKS, Builder
from fxquant.testing.network import Network
from fxquant.testing.planting import planted
from fxquant.testing.replay import CallSite, Pair, shown
from fxquant.testing.writer import Value, check_features, check_positive

_RANK_SHARES = {2: 6, 1: 1, 3: 1, 0: 2}
"""How often each rank is drawn. Most real networks, and so most passes, are made of 2D convs or of Linears."""


def _weighted_ranks(ranks: Sequence[int]) -> list[int]:
    if not ranks or not set(ranks) <= set(RANKS):
        raise InvalidArgument(f"ranks={ranks!r} must hold some of 0 (Linear), 1, 2 and 3")
    return [rank for rank in ranks for _ in range(_RANK_SHARES[rank])]


def _strategy(
    build: Callable[[Builder, Value], Value], ranks: Sequence[int], max_channels: int, without: Collection[str]
) -> st.SearchStrategy[Network]:
    check_positive(max_channels=max_channels)
    check_features(without)
    weighted_ranks = _weighted_ranks(ranks)

    @st.composite
    def drawn(draw: st.DrawFn) -> Network:
        builder = Builder(draw, weighted_ranks, max_channels, without)
        x = Value("x", builder.any_channels())
        return shown(builder.finish(build(builder, x), [x.channels, *builder.any_sides()]))

    return drawn()


def layers(
    *, ranks: Sequence[int] = RANKS, max_channels: int = 6, without: Collection[str] = ()
) -> st.SearchStrategy[Network]:
    """A strategy for networks of one conv or Linear, shrinking toward one channel. Arguments are as in `networks`."""

    def build(builder: Builder, x: Value) -> Value:
        channels = builder.any_channels()
        return builder.assign(builder.layer(x, channels, may_resize=True).format(x.name), channels)

    return _strategy(build, ranks, max_channels, without)


def groups(
    *, ranks: Sequence[int] = RANKS, max_channels: int = 6, without: Collection[str] = ()
) -> st.SearchStrategy[Network]:
    """A strategy for networks of a layer, an optional BatchNorm and an optional activation.

    They shrink toward the layer alone. Arguments are as in `networks`.
    """
    return _strategy(lambda builder, x: builder.group(x, may_resize=True), ranks, max_channels, without)


def networks(
    *,
    max_blocks: int = 3,
    ranks: Sequence[int] = RANKS,
    max_channels: int = 6,
    without: Collection[str] = (),
    containing: Pattern | Rule | None = None,
) -> st.SearchStrategy[Network]:
    """A Hypothesis strategy for small `Network`s, made of common blocks. They shrink toward a single layer.

    Args:
        max_blocks: the most blocks in a network. Most blocks are Conv-BN-ReLU or conv-ReLU-conv.
        ranks: 1, 2 and 3 allow convs of that many dimensions, and 0 allows Linears. 2D convs are drawn most often.
        max_channels: the most channels of a layer.
        without: names from `FEATURES` to leave out.
        containing: a pattern or a rule that must match in every network. The match is written from a catalog of common
            ops, among random blocks, and networks shrink toward the match alone. A `like` pattern may hold any function
            of torch's.

    Raises:
        InvalidArgument: if no match can be written. Examples are a module of your own, an op outside the catalog such
            as `op("cumsum")`, a `where` test that wants 64 channels, and `conv >> op(torch.sqrt)`, which gives NaN.
            Use `randomized` for such a pattern.
    """
    check_positive(max_blocks=max_blocks, max_channels=max_channels)
    check_features(without)
    if containing is not None:
        pattern = containing.pattern if isinstance(containing, Rule) else containing
        return planted(pattern, max_blocks, _weighted_ranks(ranks), max_channels, without).map(shown)
    return _strategy(lambda builder, x: builder.blocks(x, max_blocks), ranks, max_channels, without)


def randomized(
    build: Callable[..., nn.Module], shape: Sequence[int], **choices: Sequence[Any]
) -> st.SearchStrategy[tuple[nn.Module, Tensor]]:
    """A strategy for `(model, inputs)` pairs from a model of your own, with random weights and statistics.

    The strategy's method `at(seed, **indices)` gives one pair again, from the index of each choice.

    Args:
        build: a function or a class that makes the model.
        shape: the shape of one input sample, without the batch axis.
        choices: for each keyword of `build`, the values to draw from. They shrink toward the first value.
    """
    site = CallSite(f"randomized(build, {tuple(shape)}, **choices)")

    def at(seed: int, **indices: int) -> Pair:
        with isolated(seed), torch.no_grad():
            model = build(**{name: choices[name][index] for name, index in indices.items()}).eval()
            for name, tensor in model.state_dict().items():
                if not tensor.is_floating_point():
                    continue
                if name.endswith("running_var"):
                    tensor.uniform_(0.3, 2)  # A variance must stay well above zero.
                else:
                    tensor.uniform_(-1, 1)
            pair = Pair((model, torch.randn(2, *shape)))
        pair.site = site
        pair.choices = {"seed": seed} | indices
        return pair

    @st.composite
    def drawn(draw: st.DrawFn) -> Pair:
        seed = draw(st.integers(0, 2**16))
        indices = {name: draw(st.sampled_from(range(len(options)))) for name, options in choices.items()}
        return shown(at(seed, **indices))

    strategy: Any = drawn()
    strategy.at = at
    return strategy
