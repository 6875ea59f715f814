"""A rule is a pattern and a function that says what to do with a match."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from fxquant.errors import ConfigError
from fxquant.graph.ops import Op
from fxquant.patterns.core import Capture, Pattern


@dataclass(frozen=True)
class Skip:
    """What a rule returns to decline a match. The rule's edits are undone, and a shorter match is tried.

    Args:
        reason: why the rule declined. `refusals` and the report show it.
        culprit: the op that the reason is about. By default the reason is recorded for every matched op.
    """

    reason: str
    culprit: Op | None = None


@dataclass(frozen=True)
class Replace:
    """What a rule returns to replace part of a match, or to inline a module. A rule may return a list of these.

    Args:
        module: the new module. It takes the name of the first replaced module, and is called with the values that
            flowed into `ops`. If its `forward` has too few parameters, constants are left out, and then sizes.
        ops: the ops to replace; by default the whole match. If other ops read several of `ops`, the module must
            return a tuple with a result for each, in the order of `ops`.
        inline: whether to trace the module's `forward` into nodes, which later rules can match and `quantize` can
            quantize. An `nn.Sequential` is always inlined.
    """

    module: nn.Module
    ops: Sequence[Op | None] | None = None
    inline: bool = False


@dataclass(frozen=True)
class Decompose:
    """Put the nodes that `write` adds in place of the one matched op. `building.decomposition` makes such rules."""

    write: Callable[[Any], Any]


Outcome = Skip | Decompose | Replace | list[Replace] | nn.Module | None


@dataclass(frozen=True)
class Rule:
    """A pattern, and a function that decides what becomes of each match. Make one with the decorator `rule`.

    Attributes:
        pattern: what the rule matches.
        function: the decorated function.
        name: the function's name, which messages use.
        exact: whether the rule keeps the model's outputs.
    """

    pattern: Pattern
    function: Callable[..., Outcome]
    name: str
    exact: bool = True

    @cached_property
    def capture_names(self) -> list[str]:
        """The names that the pattern's author gave. The function must take them all."""
        return list(dict.fromkeys(self.pattern.names()))

    @cached_property
    def all_names(self) -> list[str]:
        """A match has a capture, or None, under each of these names."""
        return [*self.capture_names, *self.pattern.offered_names()]

    @cached_property
    def parameter_names(self) -> list[str]:
        """The captures that the function gets: `capture_names`, and those of the offered names that it asks for."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        offered = [name for name in self.pattern.offered_names() if takes_all or name in parameters]
        return list(dict.fromkeys([*self.capture_names, *offered]))

    def comes_from(self, package: str) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith(f"{package}.")

    def __repr__(self) -> str:
        return self.name


def rule(pattern: Pattern, *, exact: bool = True) -> Callable[[Callable[..., Outcome]], Rule]:
    """A decorator that makes a `Rule` of a function whose parameters are the pattern's captures.

    The function returns a module or a `Replace` to rewrite the match, a `Skip` to decline it, or None to accept it
    unchanged. It may edit a captured module, and must then return that module.

    Args:
        pattern: what the rule matches.
        exact: False for a rule that is meant to change the model's outputs. Otherwise `quantize` checks the outputs.
    """
    if not isinstance(pattern, Pattern):
        raise ConfigError("write @rule(pattern), with a pattern such as conv('c') >> relu('act')")

    def make(function: Callable[..., Outcome]) -> Rule:
        result = Rule(pattern, function, getattr(function, "__name__", "rule"), exact)
        try:
            inspect.signature(function).bind(**dict.fromkeys(result.parameter_names))
        except TypeError as error:
            wanted = f"must take the captures {result.capture_names}"
            if offered := list(dict.fromkeys(pattern.offered_names())):
                wanted += f", and may take {offered}"
            raise ConfigError(f"rule `{result}` {wanted}: {error}") from None
        return result

    return make


def accept(**captures: Capture) -> None:
    """The function of a bare pattern."""


def as_rules(rules: Any) -> list[Rule]:
    """Read a rule, a pattern, or any number of them. A bare pattern accepts its matches as they are."""
    if not isinstance(rules, Iterable):
        rules = [rules]
    result = []
    for item in rules:
        if not isinstance(item, (Rule, Pattern)):
            raise ConfigError(f"{item!r} is not a rule; make one with @fxquant.patterns.rule(pattern)")
        result.append(item if isinstance(item, Rule) else Rule(item, accept, "pattern"))
    return result


def module_types(rules: Iterable[Rule]) -> list[type[nn.Module]]:
    """The callers' own module types that these rules match, which capture must therefore keep whole."""
    types = (cls for item in rules for atom in item.pattern.atoms() for cls in atom.module_types)
    return [cls for cls in types if issubclass(cls, nn.Module)]
