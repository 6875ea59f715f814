"""The models of `benchmarks.device_coverage`: the smallest of each family, with random weights and fewer blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Inputs = tuple[Tensor, ...]
SIDE = 64
SAMPLES = 8
_NARROW = {"channels": (32, 32, 64, 64)}

TIMM: dict[str, dict[str, Any]] = {
    "resnet10t": _NARROW,
    "ecaresnet26t": _NARROW,
    "res2net50_48w_2s": _NARROW,
    "skresnet18": _NARROW,
    "resnest14d": _NARROW,
    "regnety_002": {},
    "densenet121": {},
    "dla46_c": {},
    "ese_vovnet19b_slim_dw": {},
    "repvgg_a0": {},
    "nf_regnet_b0": {},
    "resnetblur18": _NARROW,
    "mobilenetv3_small_050": {},
    "mobilenetv4_conv_small_050": {},
    "tf_efficientnetv2_b0": {},
    "mixnet_s": {},
    "ghostnetv2_100": {},
    "rexnet_100": {},
    "repvit_m0_9": {},
    "starnet_s050": {},
    "convnextv2_atto": {},
    "inception_next_atto": {},
    "focalnet_tiny_srf": {},
    "poolformer_s12": {},
    "gmlp_ti16_224": {"img_size": SIDE},
    "deit_tiny_patch16_224": {"img_size": SIDE},
    "eva02_tiny_patch14_224": {"img_size": 56},
    "cait_xxs24_224": {"img_size": SIDE},
    "swin_tiny_patch4_window7_224": {"img_size": SIDE, "window_size": 4, "embed_dim": 24},
    "swinv2_tiny_window8_256": {"img_size": SIDE, "window_size": 4, "embed_dim": 24},
    "xcit_nano_12_p16_224": {},
    "pvt_v2_b0": {},
    "coat_lite_tiny": {"img_size": SIDE},
    "levit_128s": {"img_size": SIDE},
    "mobilevit_xxs": {},
    "mobilevitv2_050": {},
    "edgenext_xx_small": {},
    "efficientvit_b0": {},
    "efficientformerv2_s0": {"img_size": SIDE},
    "maxvit_rmlp_pico_rw_256": {"img_size": SIDE, "depths": (1, 1, 1, 1)},
}


def _images(side: int = SIDE) -> Inputs:
    return (torch.randn(SAMPLES, 3, side, side) + torch.randn(SAMPLES, 3, 1, 1),)


@torch.no_grad()
def _drop_repeated_blocks(model: nn.Module, inputs: Inputs) -> None:
    """Of the blocks that keep their input's shape, keep the first that is made of each set of module classes."""
    keeps_shape: dict[nn.Module, bool] = {}

    def note(block: nn.Module, args: Any, result: Any) -> None:
        keeps_shape[block] = isinstance(result, Tensor) and result.shape == getattr(args[0], "shape", None)

    stages = [module for module in model.modules() if isinstance(module, (nn.Sequential, nn.ModuleList))]
    hooks = [block.register_forward_hook(note) for stage in stages for block in stage if list(block.children())]
    model.eval()(*(x[:1] for x in inputs))
    for hook in hooks:
        hook.remove()
    seen = set()
    for stage in stages:
        for name, block in list(stage.named_children()):
            if keeps_shape.get(block) and block in set(model.modules()):
                classes = frozenset(type(each).__name__ for each in block.modules()) - {"Identity", "DropPath"}
                kind = (classes, getattr(block, "shift_size", None))
                if kind in seen:
                    stage.add_module(name, _Skipped())
                seen.add(kind)


class _Skipped(nn.Module):
    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x


@torch.no_grad()
def _as_if_trained(model: nn.Module, inputs: Inputs) -> nn.Module:
    """With measured BatchNorm statistics, and with no gain that begins at zero and would hide its branch."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            parameter.uniform_(0.05, 0.3)
    for module in model.eval().modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
            module.train().momentum = 1.0
    model(*inputs)
    return model.eval()


def _timm(name: str) -> tuple[nn.Module, Inputs]:
    import timm

    options = TIMM[name]
    if name == "densenet121":
        model = timm.models.DenseNet(block_config=(2, 2, 2, 2), num_classes=10)
    elif name == "focalnet_tiny_srf":
        model = timm.models.FocalNet(embed_dim=16, num_classes=10)
    else:
        model = timm.create_model(name, num_classes=10, **options)
    inputs = _images(options.get("img_size", SIDE))
    _drop_repeated_blocks(model, inputs)
    return model, inputs


class _Boxes(nn.Module):
    """A whole YOLO, with its anchors and the decoding of its boxes."""

    def __init__(self) -> None:
        from ultralytics.nn.tasks import DetectionModel

        super().__init__()
        self.detector = DetectionModel("yolo11n.yaml", nc=4, verbose=False)
        self.detector.model[-1].dynamic = True  # The anchors are computed from the input's size at each call.

    def forward(self, images: Tensor) -> Tensor:
        return self.detector(images)[0]


class _SentenceEmbedder(nn.Module):
    """A BERT with a padding mask, and the mean over the tokens that are no padding."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.bert = BertModel(BertConfig(vocab_size=500, **sizes), add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        weights = mask.unsqueeze(-1).float()
        total = (self.bert(ids, mask).last_hidden_state * weights).sum(1)
        return F.normalize(total / weights.sum(1).clamp(min=1e-9))


def _tokens() -> Inputs:
    mask = (torch.arange(12) < torch.randint(4, 13, (SAMPLES, 1))).long()
    return torch.randint(1, 500, mask.shape) * mask, mask


class _KeywordSpotter(nn.Module):
    """A conv over a spectrogram, a bidirectional GRU, and attention over its steps."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Sequential(nn.Conv1d(20, 32, 5, 4), nn.BatchNorm1d(32), nn.ReLU())
        self.gru = nn.GRU(32, 32, batch_first=True, bidirectional=True)
        self.query, self.head = nn.Linear(64, 64), nn.Linear(64, 12)

    def forward(self, spectrogram: Tensor) -> Tensor:
        steps, _ = self.gru(self.conv(spectrogram).transpose(1, 2))
        weights = torch.einsum("btc,bc->bt", steps, self.query(steps[:, -1])).softmax(1)
        return self.head(torch.einsum("btc,bt->bc", steps, weights))


def _unet() -> tuple[nn.Module, Inputs]:
    from tests.device_models import UNet

    return UNet(16), _images()


_BUILDERS: dict[str, Callable[[], tuple[nn.Module, Inputs]]] = {
    **{name: partial(_timm, name) for name in TIMM},
    "yolo11n": lambda: (_Boxes(), (_images()[0].sigmoid(),)),
    "bert": lambda: (_SentenceEmbedder(), _tokens()),
    "keyword_spotter": lambda: (_KeywordSpotter(), (torch.randn(SAMPLES, 20, 32),)),
    "unet": _unet,
}
NAMES = list(_BUILDERS)


def build(name: str) -> tuple[nn.Module, Inputs]:
    """The model in eval mode, and a batch of its inputs."""
    torch.manual_seed(0)
    model, inputs = _BUILDERS[name]()
    return _as_if_trained(model, inputs), inputs
