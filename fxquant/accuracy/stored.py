"""Finds the embeddings and recurrent layers whose 8 bits ruin a student."""

from collections.abc import Callable

from torch import nn

from fxquant.nn import QuantEmbedding, Quantizer, QuantRecurrent
from fxquant.nn.quantizers import quantizers_in, why_uncalibrated

STORED = (QuantEmbedding, QuantRecurrent)
_LEAST_GAIN_DB = 3.0
_BEARABLE_DB = 1.0


def stored_quantizers(student: nn.Module) -> dict[str, list[Quantizer]]:
    return {name: quantizers_in(module) for name, module in student.named_modules() if isinstance(module, STORED)}


def free_harmful(student: nn.Module, before: float, figure: Callable[[], float]) -> list[str]:
    """Leave in float those that cost much, and give their names. `figure` judges the student as it then is."""
    found = {name: own for name, own in stored_quantizers(student).items() if all(each.enabled for each in own)}

    def switch(name: str, enabled: bool) -> None:
        for quantizer in found[name]:
            quantizer.enabled = enabled

    for name in found:
        switch(name, False)
    best, freed = figure() if found else before, []
    for name in found:
        switch(name, True)
        if best >= before + _LEAST_GAIN_DB and figure() < best - _BEARABLE_DB:
            switch(name, False)
            freed.append(name)
    for name in freed if why_uncalibrated(student) else ():  # nothing would be left of the student
        switch(name, True)
    return [name for name in freed if not found[name][0].enabled]
