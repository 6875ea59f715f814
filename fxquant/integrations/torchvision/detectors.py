"""torchvision's detectors. They have a second path of code for the older exporter, with a few faults to mend.

A process that has not imported torchvision holds none of its models, so nothing here is the first to import it.
"""

import sys
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from fxquant.graph.module import opaque_modules


def _is_torchvision_loaded() -> bool:
    return sys.modules.get("torchvision") is not None


def has_detector(model: nn.Module) -> bool:
    if not _is_torchvision_loaded() or not opaque_modules(model):
        return False
    from fxquant.integrations.torchvision import internals

    return any(isinstance(module, internals.DETECTOR_PARTS) for module in model.modules())


def is_written_for_tracing(filename: str) -> bool:
    """Whether this is torchvision's detection code. What that reads into Python is the same for every picture."""
    if not _is_torchvision_loaded():
        return False
    from fxquant.integrations.torchvision import internals

    return internals.is_detection_code(filename)


def with_exact_export_code() -> AbstractContextManager[None]:
    """Inside, a detector that is scripted or traced computes what it does in eager mode."""
    if not _is_torchvision_loaded():
        return nullcontext()
    from fxquant.integrations.torchvision import internals

    return internals.mending_export_code()
