"""Runs a file's runtime in another process, so that a crash in the runtime cannot end the user's program."""

from fxquant.export.isolation.session import Crash, Session

__all__ = ["Crash", "Session"]
