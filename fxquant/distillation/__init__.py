"""Fitting a student's quantizers to its float teacher, block by block, without labels."""

from fxquant.distillation.data import Batches
from fxquant.distillation.engine import distill_in_place
from fxquant.distillation.plan import Plan
from fxquant.distillation.ranges import calibrate
from fxquant.distillation.streams import observe

__all__ = ["Batches", "Plan", "calibrate", "distill_in_place", "observe"]
