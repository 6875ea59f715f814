"""What an export prints, and what it keeps from printing."""

import contextlib
import gc
import io
import logging
import warnings
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
"""torch's exporters make millions of small objects, and each collection would visit all of torch's objects too."""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch's exporters print whole graphs when they fail, and warn of their own internals when they do not."""
    level = logging.root.manager.disable
    thresholds = gc.get_threshold()
    logging.disable(logging.CRITICAL)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        gc.set_threshold(*thresholds)
