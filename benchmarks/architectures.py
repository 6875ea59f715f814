"""A few real architectures that are quick enough for every test run, in the form that `benchmarks.zoo` reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn
from torchvision import models


def _images(batch: int) -> tuple[Tensor]:
    return (torch.randn(batch, 3, 33, 33) + torch.randn(batch, 3, 1, 1),)


def _tokens(batch: int) -> dict[str, Tensor]:
    mask = torch.arange(10) < torch.randint(3, 11, (batch, 1))
    return {"input_ids": torch.randint(1, 50, (batch, 10)) * mask, "attention_mask": mask.long()}


def _detector() -> nn.Module:
    backbone = models.mobilenet_v2(width_mult=0.25).features[:4]
    backbone.out_channels = backbone[-1].out_channels
    anchors = models.detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    head = models.detection.fcos.FCOSHead(32, 1, 3, num_convs=1)
    backbone.append(nn.Conv2d(backbone.out_channels, 32, 1))
    backbone.out_channels = 32
    return models.detection.FCOS(backbone, 3, 32, 48, anchor_generator=anchors, head=head, score_thresh=0.01)


def _distilbert() -> nn.Module:
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=32, hidden_dim=64, n_layers=2, n_heads=2, initializer_range=0.15
    )
    return transformers.DistilBertForMaskedLM(config)


_BUILDERS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Any]]] = {
    "tiny_shufflenet": (partial(models.ShuffleNetV2, [1, 2, 1], [8, 16, 32, 48, 64], 100), _images),
    "tiny_efficientnet": (partial(timm.create_model, "test_efficientnet", pad_type="same"), _images),
    "tiny_vit": (partial(models.VisionTransformer, 33, 11, 2, 2, 32, 64), _images),
    "tiny_distilbert": (_distilbert, _tokens),
    "tiny_fcos": (_detector, lambda batch: (list(_images(batch)[0].sigmoid()),)),
}


def fresh_inputs(name: str, batch: int) -> Any:
    return _BUILDERS[name][1](batch)


@torch.no_grad()
def _build(name: str) -> tuple[nn.Module, Any]:
    """Random weights, with measured BatchNorm statistics and no layer left at zero."""
    torch.manual_seed(0)
    model = _BUILDERS[name][0]().eval()
    for module in model.modules():
        if isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
            module.bias.uniform_(0.0, 1.0)
    inputs = fresh_inputs(name, 32)
    model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    return model.eval(), fresh_inputs(name, 2)


ZOO = {name: partial(_build, name) for name in _BUILDERS}
