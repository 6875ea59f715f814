"""Huawei AMCT's distillation flow: write `from fxquant import amct` in place of `import amct_pytorch as amct`.

Read flow.py first: it has the three steps up to a distilled model, and saving.py has the last. config.py and
simplified.py read AMCT's two kinds of config, and groups.py finds the layers that they speak of.
"""

from fxquant.amct.algorithms import arq, ifmr, ulq_activations, ulq_weights
from fxquant.amct.flow import create_distill_config, create_distill_model, distill
from fxquant.amct.samples import DistillSampleBase, ModelSingleTensorInput
from fxquant.amct.saving import save_distill_model

__all__ = [
    "DistillSampleBase",
    "ModelSingleTensorInput",
    "arq",
    "create_distill_config",
    "create_distill_model",
    "distill",
    "ifmr",
    "save_distill_model",
    "ulq_activations",
    "ulq_weights",
]
