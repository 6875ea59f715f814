"""Runs one command, and turns whatever goes wrong into one line and an exit status."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from fxquant.cli.comparing import compare
from fxquant.cli.inputs import keeping_what_is_read
from fxquant.cli.inspecting import inspect
from fxquant.cli.options import parse
from fxquant.cli.quantizing import quantize
from fxquant.errors import Error, summary

_INTERRUPTED = 130  # Shells give this status to a process that SIGINT ended.


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments, [inspect, quantize, compare])
    try:
        with warnings.catch_warnings(), keeping_what_is_read():
            warnings.showwarning = _show_warning
            options.command(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        message = str(error) if isinstance(error, Error) else summary(error)
        print("fxquant: error:", *message.split(), file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print("fxquant: warning:", message, file=sys.stderr)
