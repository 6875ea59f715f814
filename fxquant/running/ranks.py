"""The processes that share the data under `torchrun`. Every statistic is a sum, so they only add and gather."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxquant.graph.devices import reduce_over_ranks


@dataclass(frozen=True)
class Ranks:
    """All ranks must make the same calls in the same order, even one whose share is empty."""

    rank: int = 0
    size: int = 1

    @staticmethod
    def of_all_ranks() -> "Ranks":
        if not dist.is_available() or not (dist.is_initialized() or dist.is_torchelastic_launched()):
            return Ranks()
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        return Ranks(dist.get_rank(), dist.get_world_size())

    def add_up(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.size > 1:
            for tensor in tensors:
                reduce_over_ranks(tensor)

    def total(self, number: float) -> float:
        result = torch.tensor(number, dtype=torch.float64)
        self.add_up(result)
        return float(result)

    def gather(self, item: Any) -> list[Any]:
        """Each rank's item, in the order of the ranks."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    def follow_first(self, *tensors: Tensor) -> None:
        """Give each tensor the first rank's values."""
        if self.rank > 0:
            for tensor in tensors:
                tensor.zero_()
        self.add_up(*tensors)
