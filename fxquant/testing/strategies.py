"""Hypothesis strategies for networks. Every choice shrinks toward leaving something out."""

import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.control import current_build_context
from hypothesis.errors import InvalidArgument, NoSuchExample
from torch import Tensor, nn

from fxquant.graph.state import isolated
from fxquant.patterns import Pattern, Rule
from fxquant.testing import planting
from fxquant.testing.builder import Builder, Value, check_features
from fxquant.testing.network import Network
from fxquant.testing.replay import CallSite, Pair, script

_PLANTED_WIDTH = 4
"""The channels inside a planted pattern. Each width needs a catalog of its own, which takes a capture."""
_PLANTING_TRIES = 30


def shown(example: Any) -> Any:
    """Print the example as a script, if Hypothesis is drawing it for the last time, to report a failure."""
    if current_build_context().is_final and settings().verbosity != Verbosity.quiet:
        print(script(example, []))
    return example


def _check_bounds(ranks: Sequence[int], max_channels: int, without: Collection[str]) -> None:
    if not ranks or not set(ranks) <= {0, 1, 2, 3}:
        raise InvalidArgument(f"ranks={ranks!r} must hold some of 0 (Linear), 1, 2 and 3")
    if max_channels < 1:
        raise InvalidArgument(f"max_channels={max_channels!r} must be at least 1")
    check_features(without)


def _strategy(
    build: Callable[[Builder], Value], ranks: Sequence[int], max_channels: int, without: Collection[str]
) -> st.SearchStrategy[Network]:
    _check_bounds(ranks, max_channels, without)

    @st.composite
    def drawn(draw: st.DrawFn) -> Network:
        builder = Builder(draw, ranks, max_channels, without)
        return shown(builder.finish(build(builder)))

    return drawn()


def layers(
    *, ranks: Sequence[int] = (2, 1, 3, 0), max_channels: int = 6, without: Collection[str] = ()
) -> st.SearchStrategy[Network]:
    """Networks of one conv or Linear. They shrink toward a 1x1 conv of one channel."""

    def build(builder: Builder) -> Value:
        channels = builder.draw(builder.channels)
        return builder.assign(builder.layer(builder.input, channels, may_resize=True).format("x"), channels)

    return _strategy(build, ranks, max_channels, without)


def groups(
    *, ranks: Sequence[int] = (2, 1, 3, 0), max_channels: int = 6, without: Collection[str] = ()
) -> st.SearchStrategy[Network]:
    """Networks of one layer with an optional BatchNorm and an optional activation. They shrink toward the layer."""
    return _strategy(lambda builder: builder.group(builder.input, may_resize=True), ranks, max_channels, without)


def networks(
    *,
    max_blocks: int = 3,
    ranks: Sequence[int] = (2, 1, 3, 0),
    max_channels: int = 6,
    without: Collection[str] = (),
    containing: Pattern | Rule | None = None,
) -> st.SearchStrategy[Network]:
    """Chains of the blocks that real networks have, with hazards among them. They shrink toward a single 1x1 conv.

    With `containing`, one block is a match of that pattern, or of that rule's, and they shrink toward the match alone.
    """
    if max_blocks < 1:
        raise InvalidArgument(f"max_blocks={max_blocks!r} must be at least 1")
    if containing is not None:
        pattern = containing.pattern if isinstance(containing, Rule) else containing
        return _planted(pattern, max_blocks, ranks, max_channels, without)

    def build(builder: Builder) -> Value:
        y = builder.block(builder.input)
        for _ in range(max_blocks - 1):
            goes_on = builder.pick(False, True, True)
            if not goes_on:
                break
            y = builder.block(y)
        return y

    return _strategy(build, ranks, max_channels, without)


def _planted(
    pattern: Pattern, max_blocks: int, ranks: Sequence[int], max_channels: int, without: Collection[str]
) -> st.SearchStrategy[Network]:
    if not isinstance(pattern, Pattern):
        raise InvalidArgument(f"containing={pattern!r} must be a pattern or a rule")
    _check_bounds(ranks, max_channels, without)
    width = min(max_channels, _PLANTED_WIDTH)
    usable_ranks = planting.ranks_for(pattern, list(ranks), width)

    @st.composite
    def candidates(draw: st.DrawFn) -> Network:
        builder = Builder(draw, usable_ranks, max_channels, without)
        y = builder.input = Value("x", width)
        before = builder.number(0, max_blocks - 1)
        for _ in range(before - 1):
            y = builder.block(y)
        if before:
            y = builder.maybe_read_twice(builder.group(y, width))
        planter = planting.Planter(builder, y)
        y = planter.plant(pattern, y, {})
        if planter.has_kept_shape:
            for _ in range(builder.number(0, max_blocks - 1 - before)):
                y = builder.block(builder.maybe_read_twice(y))
        return builder.finish(y)

    def holds(network: Network) -> bool:
        return planting.holds(network, pattern)

    search = settings(
        max_examples=_PLANTING_TRIES,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    try:
        find(candidates(), holds, settings=search, random=random.Random(0))
    except NoSuchExample:
        raise InvalidArgument(
            f"containing={pattern!r} cannot be planted: it matched in none of {_PLANTING_TRIES} networks written for "
            f"it, so it may need options, shapes or neighbours that the kit does not write. {planting.ADVICE}"
        ) from None
    return candidates().filter(holds).map(shown)


def randomized(
    build: Callable[..., nn.Module], shape: Sequence[int], **choices: Sequence[Any]
) -> st.SearchStrategy[tuple[nn.Module, Tensor]]:
    """`(model, inputs)` pairs from a model of your own, with random weights and statistics.

    `build` is called with one of the `choices` for each keyword, shrinking toward the first. `shape` is one sample's.
    The strategy's `at(seed, **indices)` gives one pair again, from the index of each choice.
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
