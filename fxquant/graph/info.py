"""All that a graph knows of itself besides its nodes and modules."""

import copy
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn

from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.spread import Spread

if TYPE_CHECKING:
    from fxquant.targets import Target

INFO = "fxquant"
"""The one key of a graph's `meta` that fxquant uses."""


# How far a field travels. Copies and pickles keep every field.
_INHERITED = {"is_inherited": True}
"""A graph that takes this one's place gets the value."""
_SAVED = {"is_saved": True}
"""`save` stores the value, so the field's name is part of the file format."""


@dataclass
class StudentInfo:
    """The state of a captured graph or a student. Each field states here, and nowhere else, how far it travels."""

    stands_for: type[nn.Module] | None = None
    """The model's class, if Python code still calls the graph as an instance of it."""
    example: Call | None = None
    """A small call. Read it through `Captured.example`, which follows `.to()`. `save` stores only its shapes."""
    traced_on: tuple[torch.device, torch.dtype] | None = None
    """The device and dtype that the graph had when it got its example."""
    is_made_up: bool = False
    """Whether the example's values are invented, as they are in a pickle."""
    batch_axes: BatchAxes | None = field(default=None, metadata=_SAVED)
    identity: str | None = field(default=None, metadata=_INHERITED)
    """Shared by a graph and its copies, so that they can share the batches that were read for it."""
    trainable: bool = field(default=False, metadata=_INHERITED | _SAVED)
    """As given to `capture`."""
    stay_in_eval: set[str] = field(default_factory=set, metadata=_INHERITED | _SAVED)
    """The paths of the modules that the model's own `train()` leaves in eval mode."""
    target: "Target | None" = field(default=None, metadata=_INHERITED | _SAVED)
    """None until quantizers are placed. `targets.target_of` then gives the default."""
    input_spreads: list[Spread] = field(default_factory=list, metadata=_INHERITED | _SAVED)
    """The spread of each input in the calibration data. Verification draws its inputs from these spreads."""
    output_kinds: dict[str, str] | None = field(default=None, metadata=_INHERITED | _SAVED)
    """The name of each float output's kind, or None until they are decided."""
    keeps_modules: bool = field(default=False, metadata=_INHERITED)
    """Whether it comes from format 7 or older, which neither merged adapters nor made layers of experts."""
    is_distilled: bool = field(default=False, metadata=_INHERITED | _SAVED)
    repairs: list[tuple[str, str, str]] = field(default_factory=list, metadata=_INHERITED | _SAVED)
    """The name, new precision and reason of each layer that was widened."""
    scores: dict[str, Any] | None = field(default=None, metadata=_INHERITED | _SAVED)
    """The fields of the `Scores` that `evaluate` gave. None if it was not called, or the student was fitted since."""
    ties: dict[str, str] | None = field(default=None, metadata=_INHERITED | _SAVED)
    """By the name of a node, the node of the model's that it is tied to. None if no pass or rule of the user's ran."""
    weight_signs: dict[str, str] | None = field(default=None, metadata=_INHERITED | _SAVED)
    """The signs of a few weights of the model that `ties` refer to. They tell that model from others of its class."""
    preprocessing: dict[str, Any] | None = field(default=None, metadata=_INHERITED | _SAVED)
    """The arguments of the `Preprocessing` that makes the model's input of a frame, if that is known."""
    labels: list[str] | None = field(default=None, metadata=_INHERITED | _SAVED)
    """The name of each class, if they are known."""
    yolo: dict[str, Any] | None = field(default=None, metadata=_INHERITED | _SAVED)
    """For a model of Ultralytics', what its predictor must know of it, such as the task and the stride."""
    states: dict[str, int] = field(default_factory=dict, metadata=_INHERITED | _SAVED)
    """By the name of the node of a streaming model's state input: the place of the output tensor that feeds it."""

    def inherit(self, source: "StudentInfo") -> None:
        """Take over from the graph whose place this one takes. What is set here already stays."""
        for name in _names_of(_INHERITED):
            if not self._is_set(name):
                setattr(self, name, copy.copy(getattr(source, name)))

    def to_saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _names_of(_SAVED) if self._is_set(name)}

    def restore(self, saved: dict[str, Any]) -> None:
        """A file can set only the fields that `save` stores."""
        for name in saved.keys() & _names_of(_SAVED):
            setattr(self, name, saved[name])

    def _is_set(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(StudentInfo(), name))


def _names_of(trait: dict[str, bool]) -> list[str]:
    return [each.name for each in fields(StudentInfo) if trait.items() <= each.metadata.items()]


def info_of(graph: fx.GraphModule) -> StudentInfo:
    """A function, and no attribute of the graph, since the model may have an `info` of its own."""
    if INFO not in graph.meta:
        graph.meta[INFO] = StudentInfo()
    return graph.meta[INFO]
