"""Short-time Fourier transforms as convs."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.export.decompositions.mode import decomposes
from fxquant.internals.torch import without_dispatch_modes

_MIN_ENVELOPE = 1e-11  # Below this, `torch.istft` raises an error. A file cannot, so it avoids the division by zero.


def _window(function: Any, length: Any, *args: Any, **options: Any) -> Any:
    """A window as a constant. The exporter has other coefficients for Hamming's, and lacks some other windows."""
    if not isinstance(length, int):
        return NotImplemented
    with without_dispatch_modes():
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
    decomposes(_function)(functools.partial(_window, _function))


def _basis(n_fft: int, window: Tensor | None, width: int | None) -> Tensor:
    """The windowed real and imaginary wave of each bin, as `[bins, 2, n_fft]`."""
    angles = (torch.arange(n_fft // 2 + 1)[:, None] * torch.arange(n_fft) % n_fft) * (2 * math.pi / n_fft)
    return torch.stack([angles.cos(), -angles.sin()], 1) * _centred(n_fft, window, width)


def _centred(n_fft: int, window: Tensor | None, width: int | None) -> Tensor:
    spare = n_fft - (width or n_fft)
    return F.pad(torch.ones(n_fft - spare) if window is None else window, (spare // 2, (spare + 1) // 2))


@decomposes(torch.stft)
def stft(input: Tensor, n_fft: int, **options: Any) -> Any:
    """Unless `n_fft` is a power of two, ONNX Runtime's own is slow and off by 1e-3. torch names all the options."""
    if n_fft.bit_count() == 1 or input.is_complex() or options["onesided"] is False or options["align_to_window"]:
        return NotImplemented
    wave = input.reshape(-1, 1, input.shape[-1])
    if options["center"]:
        wave = F.pad(wave, (n_fft // 2,) * 2, options["pad_mode"])
    norm = n_fft**0.5 if options["normalized"] else 1.0
    basis = _basis(n_fft, options["window"], options["win_length"]) / norm
    frames = F.conv1d(wave, basis.reshape(-1, 1, n_fft), stride=options["hop_length"] or n_fft // 4)
    parts = frames.unflatten(1, (-1, 2)).transpose(2, 3).contiguous()
    if input.dim() != 2:
        parts = parts[0]
    return torch.view_as_complex(parts) if options["return_complex"] else parts


@decomposes(torch.istft, Tensor.istft)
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
    hop = hop_length or n_fft // 4
    bins = n_fft // 2 + 1
    # Each bin but the first and the middle one also stands for its mirror image.
    multiplicity = 1 + (2 * torch.arange(bins) % n_fft != 0).float()
    basis = _basis(n_fft, window, win_length) * multiplicity[:, None, None]
    window = _centred(n_fft, window, win_length)
    parts = torch.view_as_real(input)
    if input.dim() != 3:
        parts = parts[None]
    frames = parts[:, :bins].transpose(2, 3).flatten(1, 2)
    norm = n_fft**0.5 if normalized else n_fft
    wave = F.conv_transpose1d(frames, basis.reshape(-1, 1, n_fft) / norm, stride=hop)
    envelope = F.conv_transpose1d(torch.ones_like(frames[:1, :1]), window.square()[None, None], stride=hop)
    start = n_fft // 2 if center else 0
    end = start + length if length is not None else wave.shape[2] - start
    wave = F.pad((wave / envelope.clamp(min=_MIN_ENVELOPE))[:, 0], (-start, end - wave.shape[2]))
    return wave if input.dim() == 3 else wave[0]
