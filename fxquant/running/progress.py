"""Progress bars."""

from collections.abc import Iterable
from typing import TypeVar

import torch.distributed as dist
from tqdm import tqdm

from fxquant.running.heap import trimming

Item = TypeVar("Item")


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    """The items of a long loop. Only the first rank shows a bar, and only on a terminal."""
    is_later_rank = dist.is_available() and dist.is_initialized() and dist.get_rank() > 0
    # Given None, tqdm finds out whether there is a terminal.
    return trimming(tqdm(items, title, leave=False, disable=True if is_later_rank else None))
