"""The `fxquant` command."""

from fxquant.cli.commands import main

__all__ = ["main"]
