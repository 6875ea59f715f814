"""Small models with the ops of those that run on devices. `MODELS` gives each with the shape of one sample."""

import torch
import torch.nn.functional as F
from helpers import conv, norm, unit
from torch import nn


def silu_unit(inputs, outputs, kernel=3, **options):
    return unit(inputs, outputs, nn.SiLU, kernel=kernel, **options)


class YoloBody(nn.Module):
    """A split bottleneck, pyramid pooling, an upsampling neck and two heads, as in YOLOv8."""

    def __init__(self, width=8):
        super().__init__()
        self.stem, self.split = silu_unit(3, width, stride=2), silu_unit(width, 2 * width, 1)
        self.inner, self.join = silu_unit(width, width), silu_unit(3 * width, width, 1)
        self.down, self.pool = silu_unit(width, width, stride=2), nn.MaxPool2d(5, 1, 2)
        self.pooled, self.up = silu_unit(3 * width, width, 1), nn.Upsample(scale_factor=2)
        self.heads = nn.ModuleList([conv(2 * width, 6, 1), conv(width, 6, 1)])
        self.eval()

    def forward(self, x):
        parts = list(self.split(self.stem(x)).chunk(2, 1))
        fine = self.join(torch.cat([*parts, parts[1] + self.inner(parts[1])], 1))
        coarse = self.down(fine)
        once = self.pool(coarse)
        coarse = self.pooled(torch.cat([coarse, once, self.pool(once)], 1))
        return self.heads[0](torch.cat([self.up(coarse), fine], 1)), self.heads[1](coarse)


class UNet(nn.Module):
    """It goes up once by interpolation and once by a transposed conv."""

    def __init__(self, width=8):
        super().__init__()
        self.top, self.middle, self.bottom = unit(3, width), unit(width, width), unit(width, width)
        self.mix, self.up = unit(2 * width, width), nn.ConvTranspose2d(width, width, 2, 2)
        self.head = conv(2 * width, 2, 1)
        self.eval()

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(self.bottom(F.max_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        return self.head(torch.cat([self.up(self.mix(torch.cat([bottom, middle], 1))), top], 1))


def keyword_spotter(width=16):
    def block(inputs, kernel, **options):
        return [nn.Conv1d(inputs, width, kernel, **options), norm(width, nn.BatchNorm1d), nn.ReLU()]

    separable = [*block(width, 5, groups=width, padding=4, dilation=2), *block(width, 1)]
    head = [nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 12)]
    return nn.Sequential(*block(10, 7, stride=2, padding=3), *separable, *head).eval()


MODELS = {
    "yolo": (YoloBody, (3, 32, 32)),
    "unet": (UNet, (3, 16, 16)),
    "keyword_spotter": (keyword_spotter, (10, 48)),
}
