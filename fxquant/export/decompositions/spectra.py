"""Short-time Fourier transforms as convs."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fxquant.export.decompositions.mode import form_of


def _window(function: Any, length: Any, *args: Any, **options: Any) -> Any:
    """As its values. The exporter has other coefficients for Hamming's, and lacks some of the others."""
    if not isinstance(length, int):
        return NotImplemented
    with _disable_current_modes():
        window = function(length, *args, **options)
        values = window.tolist()
    return torch.tensor(values, dtype=window.dtype)


for _function in (
    torch.hamming_window,
    torch.hann_window,
    torch.blackman_window,
    torch.bartlett_window,
    torch.kaiser_window,
):
    form_of(_function)(functools.partial(_window, _function))


def _basis(n_fft: int, window: Tensor | None, width: int | None) -> Tensor:
    """The windowed real and imaginary wave of each bin, as `[bins, 2, n_fft]`."""
    angles = (torch.arange(n_fft // 2 + 1)[:, None] * torch.arange(n_fft) % n_fft) * (2 * math.pi / n_fft)
    return torch.stack([angles.cos(), -angles.sin()], 1) * _centred(n_fft, window, width)


def _centred(n_fft: int, window: Tensor | None, width: int | None) -> Tensor:
    spare = n_fft - (width or n_fft)
    return F.pad(torch.ones(n_fft - spare) if window is None else window, (spare // 2, (spare + 1) // 2))


@form_of(torch.stft)
def stft(input: Tensor, n_fft: int, **options: Any) -> Any:
    """Unless `n_fft` is a power of two, ONNX Runtime's own is slow and off by 1e-3. torch names all the options."""
    if n_fft.bit_count() == 1 or input.is_complex() or options["onesided"] is False or options["align_to_window"]:
        return NotImplemented
    wave = input.reshape(-1, 1, input.shape[-1])
    wave = F.pad(wave, (n_fft // 2,) * 2, options["pad_mode"]) if options["center"] else wave
    basis = _basis(n_fft, options["window"], options["win_length"]) / n_fft ** (0.5 * options["normalized"])
    frames = F.conv1d(wave, basis.reshape(-1, 1, n_fft), stride=options["hop_length"] or n_fft // 4)
    parts = frames.unflatten(1, (-1, 2)).transpose(2, 3).contiguous()
    parts = parts if input.dim() == 2 else parts[0]
    return torch.view_as_complex(parts) if options["return_complex"] else parts


@form_of(torch.istft, Tensor.istft)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """The inverse transform of each frame, its window and the overlapping sum are one transposed conv."""
    if return_complex:
        return NotImplemented
    hop, bins = hop_length or n_fft // 4, n_fft // 2 + 1
    mirrored = 1 + (2 * torch.arange(bins) % n_fft != 0).float()  # all but the first and the middle bin stand for two
    basis, window = _basis(n_fft, window, win_length) * mirrored[:, None, None], _centred(n_fft, window, win_length)
    parts = torch.view_as_real(input)
    frames = (parts if input.dim() == 3 else parts[None])[:, :bins].transpose(2, 3).flatten(1, 2)
    wave = F.conv_transpose1d(frames, basis.reshape(-1, 1, n_fft) / n_fft ** (0.5 if normalized else 1), stride=hop)
    envelope = F.conv_transpose1d(torch.ones_like(frames[:1, :1]), window.square()[None, None], stride=hop)
    start = n_fft // 2 * center
    end = start + length if length is not None else wave.shape[2] - start
    wave = F.pad((wave / envelope.clamp(min=1e-11))[:, 0], (-start, end - wave.shape[2]))
    return wave if input.dim() == 3 else wave[0]
