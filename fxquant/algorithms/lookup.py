"""An algorithm from its name, its class or itself."""

from collections.abc import Mapping, Sequence
from typing import Any

from fxquant.errors import ConfigError


def looked_up(option: str, given: Any, stock: Mapping[str, type], members: Sequence[str]) -> Any:
    """The object that `given` stands for, which must have all of `members`. `option` names it in the error."""
    found = stock.get(given.strip().lower()) if isinstance(given, str) else given
    if isinstance(found, type):
        found = found()
    if not all(hasattr(found, member) for member in members):
        wanted = " and ".join(f"`{member}`" for member in members)
        raise ConfigError(f"unknown {option} {given!r}: choose one of {list(stock)}, or pass an object with {wanted}")
    return found
