"""Steps from GraphModule to GraphModule, and pipelines of them."""

from fxquant.passes.base import Pass, Pipeline
from fxquant.passes.delayed import UseDelayedScaling
from fxquant.passes.distill import Calibrate, Distill, RoundToNearest
from fxquant.passes.equalize import Equalize
from fxquant.passes.insert_qat import InsertQAT
from fxquant.passes.normalize import Normalize
from fxquant.passes.place import FitTarget, PlaceQuantizers
from fxquant.passes.repair import Repair
from fxquant.passes.rewrite import FoldBatchNorm, Rewrite
from fxquant.running.batches import Batches

__all__ = [
    "Batches",
    "Calibrate",
    "Distill",
    "Equalize",
    "FitTarget",
    "FoldBatchNorm",
    "InsertQAT",
    "Normalize",
    "Pass",
    "Pipeline",
    "PlaceQuantizers",
    "Repair",
    "Rewrite",
    "RoundToNearest",
    "UseDelayedScaling",
]
