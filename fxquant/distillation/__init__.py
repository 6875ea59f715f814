"""Calibrates, solves and trains a student's quantizers, without labels.

`calibration.py` sets the activations' ranges. `schedule.py` then takes each graph of the model through one schedule,
`fast.py` or `thorough.py`. A schedule is made of the steps in `job.py`, which solve layers (`solving.py`) and train
blocks (`trainer.py`, with a rounding in `soft_layer.py` and an optimizer in `descent.py`). `resume.py` keeps each
finished stage. `block_module.py` hands a block to a loop of the user's own.

Read `fast.py` first.
"""

from fxquant.distillation.calibration import calibrate
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.schedule import distill_in_place

__all__ = ["DistillOptions", "calibrate", "distill_in_place"]
