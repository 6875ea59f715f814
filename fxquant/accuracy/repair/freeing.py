"""Finds the embeddings and recurrent layers whose 8 bits ruin a student, and leaves them in float."""

from collections.abc import Callable

from torch import nn

from fxquant.accuracy.stored import stored_quantizers
from fxquant.nn.quantizers import Quantizer, why_uncalibrated

FREED_REASON = "rounding its weights caused much of the noise"
_LEAST_GAIN_DB = 3.0  # In float such a module is four times as large, so the noise must at least be halved.
_BEARABLE_DB = 1.0  # A module that costs less than this stays in 8 bits.


def still_stored(student: nn.Module) -> dict[str, list[Quantizer]]:
    """The quantizers of each embedding and recurrent layer that has not been left in float, by its name."""
    return {
        name: quantizers
        for name, quantizers in stored_quantizers(student).items()
        if all(quantizer.enabled for quantizer in quantizers)
    }


def free_harmful(student: nn.Module, before_db: float, figure: Callable[[], float]) -> list[str]:
    """Leave the harmful modules in float, and return their names. `figure` judges the student as it then is."""
    candidates = still_stored(student)
    if not candidates:
        return []

    def switch(name: str, enabled: bool) -> None:
        for quantizer in candidates[name]:
            quantizer.enabled = enabled

    for name in candidates:
        switch(name, enabled=False)
    best_db = figure()
    is_worthwhile = best_db >= before_db + _LEAST_GAIN_DB
    freed = []
    for name in candidates:
        switch(name, enabled=True)
        if is_worthwhile and figure() < best_db - _BEARABLE_DB:
            switch(name, enabled=False)
            freed.append(name)
    if why_uncalibrated(student):  # Nothing quantized would be left of the student.
        for name in freed:
            switch(name, enabled=True)
        return []
    return freed
