"""One folder for each runtime. `catalog.py` finds a student's runtime.

| File | Job |
|---|---|
| `table.py`, `rules.py` | the `Target`, and the rewrites that fit a graph to it. They lie below the passes. |
| `write.py` | `RUNTIME`, the `fxquant.export.Runtime` that writes the file. It lies above the passes. |
| `run.py` | loads a file, in the worker process. It does not import fxquant. |
| `check.py` | what the runtime checks besides, or in place of, the usual comparison |

No `__init__` here imports a runtime's files, so that a table is read without its writer.
"""

# `targets` imports each table, and each table imports `targets`. That works only if `targets` is the first to begin.
from fxquant import targets  # noqa: F401
