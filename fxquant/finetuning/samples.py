"""Takes a batch of the caller's data apart into samples, labels included, and puts samples together again."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.trees import parts_of, tensors_in, with_parts

KEYS = 1 << 32
"""A key is less than this."""
_GOLDEN_RATIO = 0x9E3779B1  # The checksums of similar samples form patterns, which this factor scatters.


class _PerSample(list[Any]):
    """A list with an item for each sample, such as file names or a detector's targets."""


def key_of(content: bytes) -> int:
    return zlib.crc32(content) * _GOLDEN_RATIO % KEYS


def sample_count(batch: Any, call: Call, axes: BatchAxes | None) -> int | None:
    """How many samples the batch has, or None if they cannot be told apart."""
    if not axes or any(axis != 0 for axis in axes):
        return None
    count = call.batch_size(axes)
    is_even = all(np.ndim(column) and len(column) == count for column in _columns(batch, count) if _is_array(column))
    return count if is_even else None


def keys_of(call: Call, count: int | None) -> list[int]:
    """A number for each sample that depends only on its inputs. With no `count`, the whole call is one sample."""
    tensors = tensors_in(call)
    mask = call.kwargs.get("attention_mask")
    if isinstance(mask, Tensor):  # A text is the same text, however far it is padded.
        tensors = [x * mask if x.shape == mask.shape else x for x in tensors]
    rows = [x.cpu().reshape(count or 1, -1).contiguous().view(torch.uint8).numpy() for x in tensors if x.numel()]
    return [key_of(b"".join(row.tobytes().strip(b"\0") for row in sample)) for sample in zip(*rows, strict=True)]


def picked(batch: Any, count: int | None, places: Sequence[int]) -> Any:
    """A copy of the batch with only the samples at `places`."""

    def pick(column: Any) -> Any:
        return column[list(places)] if _is_array(column) else _PerSample(column[place] for place in places)

    return _map_columns(pick, batch, count)


def in_batches(samples: Iterable[Any], size: int) -> list[list[Any]]:
    """Lists of up to `size` samples that `joined` can take."""
    alike = defaultdict(list)
    for sample in samples:
        form = _map_columns(lambda column: (column.shape, column.dtype) if _is_array(column) else None, sample, 1)
        alike[repr(form)].append(sample)
    return [group[start : start + size] for group in alike.values() for start in range(0, len(group), size)]


def joined(samples: list[Any]) -> Any:
    """One batch from several that `picked` gave, each of one sample."""
    remaining = zip(*(_columns(sample, 1) for sample in samples), strict=True)

    def join(column: Any) -> Any:
        parts = next(remaining)
        if isinstance(column, Tensor):
            return torch.cat(parts)
        return np.concatenate(parts) if _is_array(column) else list(itertools.chain(*parts))

    return _map_columns(join, samples[0], 1)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _is_per_sample(value: Any, count: int | None) -> bool:
    if isinstance(value, _PerSample):
        return True
    if not isinstance(value, list | tuple) or len(value) != count:
        return False
    return not all(_is_array(item) and item.shape[:1] == (count,) for item in value)


def _map_columns(function: Callable[[Any], Any], tree: Any, count: int | None, is_top: bool = True) -> Any:
    """A copy of `tree` in which `function` has replaced each array, and each list with an item for each sample."""
    if _is_array(tree) or (not is_top and _is_per_sample(tree, count)):
        return function(tree)
    parts = parts_of(tree)
    if parts is None:
        return tree
    return with_parts(tree, {key: _map_columns(function, part, count, is_top=False) for key, part in parts.items()})


def _columns(batch: Any, count: int) -> list[Any]:
    found: list[Any] = []
    _map_columns(found.append, batch, count)
    return found
