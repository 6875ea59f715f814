"""Quantization-aware training of a whole student, with labels or without.

Read `workflow.py` first, and then `training.py`. `latent.py` is the form in which a layer trains,
`rates.py` says how fast each tensor moves, and `verdict.py` decides whether the result is kept.
"""

from fxquant.finetuning.rates import param_groups
from fxquant.finetuning.workflow import finetune

__all__ = ["finetune", "param_groups"]
