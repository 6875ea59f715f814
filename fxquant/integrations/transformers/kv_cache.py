"""One file for a causal language model's prompt and for each later token, with Optimum's names."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.export.flat import raising_unless
from fxquant.export.job import Trial, require_captured
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import tensors_in
from fxquant.integrations.transformers.fallback import fallback_of
from fxquant.integrations.transformers.python_job import (
    PythonJob,
    cache_argument,
    cache_of,
    running_on_a_cache,
    trials_of,
)
from fxquant.nn import quantizers_off

_TRIED = [(2, 0, 5), (2, 5, 1), (3, 4, 3), (1, 0, 1), (1, 1, 1), (1, 9, 2)]
"""Batch, cached tokens and new tokens."""


class _Step(nn.Module):
    """The model with its cache as plain tensors."""

    def __init__(self, model: Any, last_logits: bool) -> None:
        super().__init__()
        self.model = model
        self.cache_name = cache_argument(model)
        self.last_logits = last_logits
        self.window = _window_of(model.config)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]) -> Any:
        cache = cache_of(past[::2], past[1::2])
        total = input_ids.shape[1] + (past[0].shape[-2] if past else 0)
        # The mask is cut by index, so that an exporter need not know how the three lengths are related.
        mask = attention_mask.index_select(1, torch.arange(total))
        mask = raising_unless(mask, torch.zeros((), dtype=torch.long) + attention_mask.shape[1] == total)
        if self.window:
            mask = raising_unless(mask, _fits_window(mask, self.window))
        given = {"input_ids": input_ids, "attention_mask": mask, "position_ids": position_ids, self.cache_name: cache}
        logits = self._last_logits(given) if self.last_logits else self._logits(given)
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    def _logits(self, given: dict[str, Any]) -> Tensor:
        return self.model(**given, use_cache=True, return_dict=True).logits

    def _last_logits(self, given: dict[str, Any]) -> Tensor:
        """The head sees only each row's last token that is no padding. `logits_to_keep` cannot tell rows apart."""
        mask = given["attention_mask"]
        new = torch.arange(given["input_ids"].shape[1])
        is_token = mask.index_select(1, new + (mask.shape[1] - given["input_ids"].shape[1]))
        last = (is_token * new).amax(1)[:, None, None]

        def keep_last(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            states, *rest = inputs
            return states.gather(1, last.expand(-1, 1, states.shape[2])), *rest

        with self.model.get_output_embeddings().register_forward_pre_hook(keep_last):
            return self._logits(given)


def _window_of(config: Any) -> int | None:
    """The most tokens that some layer attends to, if any layer has such a limit."""
    config = config.get_text_config()
    if set(getattr(config, "layer_types", None) or ()) == {"full_attention"}:
        return None
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)


def _fits_window(mask: Tensor, window: int) -> Tensor:
    """A window counts places in the cache. So padding between a row's tokens would push tokens out of it."""
    counts = mask.cumsum(1)
    is_gap = (mask == 0) & (counts > 0) & (counts < mask.sum(1, keepdim=True))
    return (is_gap.long().sum() == 0) | (torch.zeros((), dtype=torch.long) + mask.shape[1] <= window)


def is_causal_student(student: nn.Module) -> bool:
    is_decoder = not getattr(getattr(student, "config", None), "is_encoder_decoder", True)
    return is_decoder and fallback_of(student) is not None


class KvCacheJob(PythonJob):
    """With `last_logits`, the file returns the logits of each row's last token alone."""

    def __init__(self, student: Any, example_inputs: Any, last_logits: bool = False) -> None:
        own = copy_on_cpu(require_captured(student)).float()
        fallback = fallback_of(own)
        example = Call.of(example_inputs)
        self._tokens = example.kwargs.get("input_ids", tensors_in(example)[0]).cpu().flatten()
        if not fallback or not is_causal_student(own) or self._tokens.is_floating_point():
            raise ConfigError(
                "kv_cache=True is for a causal language model of transformers, and an example with input_ids. "
                "export_pretrained writes an encoder-decoder with its cache. Export any other model without a cache, "
                'and with "use_cache": False in the example'
            )
        self._tried = _TRIED
        self.python = set_mode(_Step(fallback.model(), last_logits), False)
        with running_on_a_cache():
            traced = self._call(2, 3, 4)
        cached = [f"{index}.{part}" for index in range(len(traced.args[3]) // 2) for part in ("key", "value")]
        new = (1, "sequence_length")
        lengths = {"input_ids": new, "attention_mask": (1, "total_sequence_length"), "position_ids": new}
        lengths |= {f"past_key_values.{name}": (2, "past_sequence_length") for name in cached}
        inputs = {name: {0: "batch_size", axis: label} for name, (axis, label) in lengths.items()}
        super().__init__(own, self.python, traced, inputs, ["logits", *(f"present.{name}" for name in cached)])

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
        with torch.no_grad(), quantizers_off(self.python):
            _, *past = self.python(ids[:, :-new], mask[:, :-new], positions[:, :-new], [])
        past = [x[:, :, :cached].contiguous() for x in past]
        return Call((ids[:, -new:], mask[:, length - cached - new :], positions[:, -new:], past)).copy()

    def trials(self) -> list[Trial]:
        return trials_of(self._call, self._tried)

    def meaningful(self, call: Call, outputs: list[Tensor]) -> list[Tensor]:
        """No token reads the logits or the cache of padding, and the least rounding may change those entirely."""
        if self.reference is not self.python:
            return outputs
        input_ids, mask, *_ = call.args
        logits, *present = outputs
        if logits.shape[:-1] == input_ids.shape:
            logits = logits * mask[:, -input_ids.shape[1] :, None]
        # A product leaves a NaN where it is, and that would reach the tokens. A wrong shape is left to be reported.
        return [logits, *(x * mask[:, None, :, None] if x.shape[::2] == mask.shape else x for x in present)]

    def continuing_one_row(self) -> "KvCacheJob":
        """The job of verifying a file that can add several tokens to a cache only in a batch of one."""
        job = copy.copy(self)
        job._tried = [(1 if cached and new > 1 else batch, cached, new) for batch, cached, new in _TRIED]
        return job
