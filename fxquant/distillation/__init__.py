"""Calibrates, solves and trains a student's quantizers, without labels."""

from fxquant.distillation.calibration import calibrate
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.schedule import distill_in_place

__all__ = ["DistillOptions", "calibrate", "distill_in_place"]
