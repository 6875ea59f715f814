"""A small ResNet and a small ViT for Fashion-MNIST, beside the MobileNet of `examples/train_with_labels.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.train_with_labels import CLASSES, conv_unit, mobilenet


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv_unit(inputs, outputs, 3, stride), conv_unit(outputs, outputs, 3)[:-1])
        self.shortcut = nn.Identity() if stride == 1 else conv_unit(inputs, outputs, 1, stride)[:-1]

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def resnet() -> nn.Module:
    blocks = [_Residual(16, 16, 1), _Residual(16, 32, 2)]
    return nn.Sequential(conv_unit(1, 16, 3, 2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES))


class _Encoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(queries, keys, values)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _VisionTransformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        self.encoders = nn.Sequential(_Encoder(width, 3), _Encoder(width, 3), nn.LayerNorm(width))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.encoders(tokens).mean(1))


NETWORKS = {"MobileNet": mobilenet, "ResNet": resnet, "ViT": _VisionTransformer}
