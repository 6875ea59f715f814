"""Runs a file's runtime in another process, so that a crash in the runtime cannot end the user's program.

`session.py` is this side, and `worker.py` the other. The loaders lie in each runtime's `run.py`.
"""

from fxquant.export.isolation.session import Crash, in_this_process, least_seconds, on_tensors, start

__all__ = ["Crash", "in_this_process", "least_seconds", "on_tensors", "start"]
