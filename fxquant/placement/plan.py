"""What a planner decides, and `insert_quantizers` carries out."""

import math
from dataclasses import dataclass, field

from torch import fx

from fxquant.formats import Scheme
from fxquant.targets import FixedRange, Kernel

UNLIMITED = (-math.inf, math.inf)


@dataclass(eq=False)
class Range:
    """A quantizer that is yet to be made. All the places that hold this very object share the quantizer."""

    scheme: Scheme
    limits: tuple[float, float] = UNLIMITED
    fixed: FixedRange | None = None


@dataclass(frozen=True)
class Placement:
    outputs: dict[fx.Node, tuple[fx.Node, Range]] = field(default_factory=dict)
    """For an op with a kernel: the last node that the kernel computes, and the range that all its readers see."""
    copies: dict[tuple[fx.Node, fx.Node], Range] = field(default_factory=dict)
    """For a tensor and a reader: the range of a quantized copy that the tensor's other readers need not see."""
    kernels: dict[fx.Node, Kernel] = field(default_factory=dict)
