"""Runs one command, and turns whatever goes wrong into one line and an exit status."""

import argparse
import importlib
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from fxquant.cli.options import COMMANDS, parse
from fxquant.errors import Error, summary

_INTERRUPTED = 130  # Shells give this status to a process that SIGINT ended.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `fxquant` command on these arguments, or on `sys.argv`. Returns the exit status."""
    options = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        _run(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        message = str(error) if isinstance(error, Error) else summary(error)
        print("fxquant: error:", *_with_options(message).split(), file=sys.stderr)
        return 1
    return 0


def _run(options: argparse.Namespace) -> None:
    """The library is imported only here, so that help and a mistake in the options need no torch."""
    from fxquant.cli.inputs import keeping_what_is_read

    command = getattr(importlib.import_module(COMMANDS[options.command].module), options.command)
    with warnings.catch_warnings(), keeping_what_is_read():
        warnings.showwarning = _show_warning
        command(options)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print("fxquant: warning:", _with_options(str(message)), file=sys.stderr)


def _with_options(message: str) -> str:
    """The library's advice names arguments of Python, which the command takes as options."""
    message = re.sub(r"\b(min_snr_db|effort)='?([\w.]*\w)'?", lambda found: f"--{found[1]} {found[2]}", message)
    return message.replace("--min_snr_db", "--min-snr-db")
