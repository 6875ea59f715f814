"""From a loader's batch to a model's inputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxquant.amct.arguments import FlowError
from fxquant.errors import DataError
from fxquant.graph.trees import describe


class DistillSampleBase:
    """Subclass this to pick the model's inputs from a batch, and pass an instance to `distill`."""

    @staticmethod
    def get_model_input_data(samples: Any) -> Any:
        """Return the model's inputs: a tensor, a list or tuple of tensors, or a dict of tensors by argument name."""
        raise NotImplementedError("a subclass of DistillSampleBase must define get_model_input_data")


class ModelSingleTensorInput(DistillSampleBase):
    """The `sample_instance` for a model that takes one tensor."""

    @staticmethod
    def get_model_input_data(samples: Any) -> Tensor:
        """Return the batch if it is a tensor, and otherwise its first item."""
        first = samples[0] if isinstance(samples, (list, tuple)) and samples else samples
        if not isinstance(first, Tensor):
            raise DataError(f"a batch must be a tensor, or start with one, but it is {describe(samples):.200}")
        return first


def model_inputs(batch: Any, sample_instance: DistillSampleBase | None) -> Any:
    """The part of a batch that the model takes. Without a `sample_instance`, that is the whole batch."""
    if sample_instance is None:
        return batch
    found = sample_instance.get_model_input_data(batch)
    if isinstance(found, Mapping):
        parts = list(found.values())
    elif isinstance(found, (list, tuple)):
        parts = list(found)
    else:
        parts = [found]
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise FlowError(f"sample_instance must give a tensor, or a list or dict of tensors, not {describe(found):.200}")
    return found
