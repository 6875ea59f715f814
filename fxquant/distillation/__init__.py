"""Runs the data through student and teacher for the algorithms, without labels."""

from fxquant.distillation.calibration import calibrate
from fxquant.distillation.data import Batches
from fxquant.distillation.evaluation import observe
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.schedule import distill_in_place

__all__ = ["Batches", "DistillOptions", "calibrate", "distill_in_place", "observe"]
