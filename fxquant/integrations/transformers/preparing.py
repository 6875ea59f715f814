"""What capture changes in its own copy of a model of transformers."""

import sys

from torch import nn


def is_of_transformers(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def drop_unused_cache(model: nn.Module) -> None:
    """A decoder that classifies or embeds returns a KV cache too, though no later call will read it."""
    if not is_of_transformers(model) or hasattr(model, "generate"):
        return
    for module in model.modules():
        config = vars(module).get("config")
        if getattr(config, "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]
