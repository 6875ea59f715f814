"""Steps from GraphModule to GraphModule, and pipelines of them.

Read `base.py` first, for what a pass is, and then `pipeline.py`, which times and verifies passes. Most passes are thin:
each checks its options, and calls the package that holds its logic. `fxquant.recipe` lists them in order.
"""

from fxquant.passes.base import Pass
from fxquant.passes.delayed import UseDelayedScaling
from fxquant.passes.describe import Describe
from fxquant.passes.distill import Calibrate, Distill, RoundToNearest
from fxquant.passes.equalize import Equalize
from fxquant.passes.insert_qat import InsertQAT
from fxquant.passes.normalize import Normalize
from fxquant.passes.pipeline import Pipeline
from fxquant.passes.place import FitTarget, PlaceQuantizers
from fxquant.passes.recover import Recover, Tie, Transform
from fxquant.passes.repair import Repair
from fxquant.passes.rewrite import FoldBatchNorm, Rewrite
from fxquant.passes.states import MarkStates
from fxquant.running.batches import Batches

__all__ = [
    "Batches",
    "Calibrate",
    "Describe",
    "Distill",
    "Equalize",
    "FitTarget",
    "FoldBatchNorm",
    "InsertQAT",
    "MarkStates",
    "Normalize",
    "Pass",
    "Pipeline",
    "PlaceQuantizers",
    "Recover",
    "Repair",
    "Rewrite",
    "RoundToNearest",
    "Tie",
    "Transform",
    "UseDelayedScaling",
]
