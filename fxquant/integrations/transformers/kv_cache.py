"""One file for a causal language model's prompt and for each later token, with Optimum's names."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import ConfigError, ExportError, summary
from fxquant.export.flat import raising_unless
from fxquant.export.job import DRAWS, ExportJob, Trial, require_captured
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import ops
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import tensors_in
from fxquant.integrations.transformers.fallback import fallback_of
from fxquant.nn import ActivationQuantizer, BlockRotation, ChannelScale, Quantizer, quantizers_off
from fxquant.tracing import capture

_TRIED = [(2, 0, 5), (2, 5, 1), (3, 4, 3), (1, 0, 1), (1, 1, 1), (1, 9, 2)]
"""Batch, cached tokens and new tokens."""


class _Step(nn.Module):
    """The model with its cache as plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]) -> Any:
        from transformers import DynamicCache

        cache: Any = DynamicCache()
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, index)
            layer = cache.layers[index]
            layer.keys, layer.values = keys, values
            layer.get_seq_length = lambda layer=layer: layer.keys.shape[-2]  # Its own branches on an empty cache.
        total = input_ids.shape[1] + (past[0].shape[-2] if past else 0)
        # The mask is cut by index, so that an exporter need not know how the three lengths are related.
        mask = attention_mask.index_select(1, torch.arange(total))
        mask = raising_unless(mask, torch.zeros((), dtype=torch.long) + attention_mask.shape[1] == total)
        given = {"attention_mask": mask, "position_ids": position_ids, self.cache_name: cache}
        logits = self.model(input_ids=input_ids, **given, use_cache=True, return_dict=True).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]


class KvCacheJob(ExportJob):
    """Traces the model's own Python around the student's layers, and verifies against that Python."""

    raises_beyond = True  # The file raises an error past the longest text that the model takes.

    def __init__(self, student: Any, example_inputs: Any) -> None:
        own = copy_on_cpu(require_captured(student)).float()
        fallback = fallback_of(own)
        example = Call.of(example_inputs)
        self._tokens = example.kwargs.get("input_ids", tensors_in(example)[0]).cpu().flatten()
        is_decoder = fallback and not getattr(getattr(own, "config", None), "is_encoder_decoder", True)
        if not fallback or not is_decoder or self._tokens.is_floating_point():
            raise ConfigError(
                "kv_cache=True is for a causal language model of transformers that has no encoder, and an example "
                'with input_ids. Export any other without it, and with "use_cache": False in the example'
            )
        self._step = set_mode(_Step(fallback.model()), False)
        try:
            traced = self._call(2, 3, 4)
            graph = _captured(self._step, traced)
        except Exception as error:
            raise ExportError(f"the model does not run on a cache of keys and values: {summary(error)}") from error
        info_of(graph).target = info_of(own).target
        cached = [f"{index}.{part}" for index in range(len(traced.args[3]) // 2) for part in ("key", "value")]
        new = (1, "sequence_length")
        lengths = {"input_ids": new, "attention_mask": (1, "total_sequence_length"), "position_ids": new}
        lengths |= {f"past_key_values.{name}": (2, "past_sequence_length") for name in cached}
        free = {name: {0: "batch_size", axis: label} for name, (axis, label) in lengths.items()}
        outputs = ["logits", *(f"present.{name}" for name in cached)]
        super().__init__(
            graph, traced, input_names=list(lengths), output_names=outputs, free_dims=free, free_batch=False
        )
        self._whole = self.model

    @property
    def reference(self) -> nn.Module:
        """A part of the graph, which is exported to find a fault, has no Python of its own to compare with."""
        return self._step if self.model is self._whole else self.model

    def _call(self, batch: int, cached: int, new: int) -> Call:
        """Tokens of the example, in a batch that is padded on the left, with the cache that the float model gives."""
        length = max(cached, 1) + new
        ids = self._tokens[torch.randint(len(self._tokens), (batch, length))].long()
        rows = torch.arange(batch)[:, None]
        if cached:
            first_tokens = rows * min(2, length - 2)
        else:  # The first token only gives the cache its shape, and is cut off below.
            first_tokens = rows * min(2, new - 1) + 1
        mask = (torch.arange(length) >= first_tokens).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        with torch.no_grad(), quantizers_off(self._step):
            _, *past = self._step(ids[:, :-new], mask[:, :-new], positions[:, :-new], [])
        past = [x[:, :, :cached].contiguous() for x in past]
        return Call((ids[:, -new:], mask[:, length - cached - new :], positions[:, -new:], past)).copy()

    def trials(self) -> list[Trial]:
        def drawn(*sizes: int) -> list[Callable[[Call], Call]]:
            return [lambda _: self._call(*sizes)] * DRAWS

        return [Trial({}, drawn(*sizes)) for sizes in _TRIED]


def _captured(step: _Step, example: Call) -> Captured:
    enabled = {path for path, module in step.named_modules() if isinstance(module, Quantizer) and module.enabled}
    with quantizers_off(step):  # The float model is far quicker to run.
        graph = capture(step, example)
    for path in enabled:
        vars(graph.get_submodule(path))["enabled"] = True
    for _, region in regions(graph):  # Layers that share an input have each been given its quantizer.
        first: dict[Any, fx.Node] = {}
        for op in ops(region):
            if not isinstance(op.module, (ActivationQuantizer, BlockRotation, ChannelScale)):
                continue
            same = first.setdefault((op.module, op.node.args), op.node)
            if same is not op.node:
                op.node.replace_all_uses_with(same)
                region.graph.erase_node(op.node)
        region.recompile()
    return graph
