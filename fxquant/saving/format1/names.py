"""Pairs the tensors of a file with the rebuilt graph's. Some are named after nodes, which any edit can rename."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from fxquant.errors import CheckpointError
from fxquant.graph.module import Captured, join
from fxquant.nn import Quantizer
from fxquant.nn.absorbed import SNAPSHOT


def present_names(student: Captured, saved_quantizers: Iterable[str], saved_tensors: Iterable[str]) -> dict[str, str]:
    """For the name of each tensor in the file, its name in `student`."""
    quantizers = [name for name, module in student.named_modules() if isinstance(module, Quantizer)]
    owners = _paired(filter(_is_placed, saved_quantizers), filter(_is_placed, quantizers), _owner_of)
    saved_names = {}
    for name in saved_tensors:
        owner, _, attribute = name.rpartition(".")
        saved_names[join(owners.get(owner, owner), attribute)] = name
    state = [*dict(student.named_parameters()), *dict(student.named_buffers())]
    state = [name for name in state if not name.endswith(SNAPSHOT)]  # Format 1 had none.
    tensors = _paired(sorted(saved_names, key=_counters), sorted(state, key=_counters), _without_counters)
    return {saved_names[name]: present for name, present in tensors.items()}


def _is_placed(quantizer: str) -> bool:
    """Whether the quantizer is named after the node that it reads."""
    return bool(re.search(r"(^|\.)quantizers\.[^.]+$", quantizer))


def _owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def _counters(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _without_counters(name: str) -> str:
    return re.sub(r"(_|(?<=_constant))\d+(?=\.|$)", "", name)


def _paired(in_file: Iterable[str], in_student: Iterable[str], kind_of: Callable[[str], str]) -> dict[str, str]:
    """Names of one kind are paired in the order given, unless both sides have the same names."""
    sides: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((in_file, in_student)):
        for name in names:
            sides[kind_of(name)][side].append(name)
    pairs: dict[str, str] = {}
    for stored, built in sides.values():
        if len(stored) != len(built):
            name = min(set(stored) ^ set(built))
            raise CheckpointError(f"only the {'file' if name in stored else 'model'} has `{name}`")
        partners = stored if set(stored) == set(built) else built
        pairs.update(zip(stored, partners, strict=True))
    return pairs
