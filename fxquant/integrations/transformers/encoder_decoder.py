"""An encoder-decoder as an encoder and a cached decoder, with Optimum's names.

The decoder is exported in two parts, which `merging.py` joins. One part projects the encoder's states to the keys and
values of cross-attention. The other is a step, which takes both caches and returns the longer one of self-attention.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError
from fxquant.export.interface import Interface, input_names_of
from fxquant.export.job import DRAWS, ExportJob, Trial, in_float32
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.module import Captured
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import tensors_in
from fxquant.integrations.transformers.axes import MASK, dynamic_axes
from fxquant.integrations.transformers.fallback import fallback_of
from fxquant.integrations.transformers.python_job import (
    Axes,
    PythonJob,
    cache_argument,
    cache_of,
    running_on_a_cache,
    trials_of,
)
from fxquant.nn import quantizers_off

SWITCH = "use_cache_branch"
_PARTS = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
"""The tensors that the cache holds for each layer. `decoder` is self-attention, and `encoder` is cross-attention."""
_SHORT_TEXT = 7  # This differs from every other size that is traced, so that no two sizes are taken for one.
_LONGEST_TEXT = 128  # Capture and verification run the example many times.

# Each case gives the batch, the cached tokens, the new tokens, and the share of the example that the encoder reads.
_TRACED = (2, 3, 4, 1.0)
_FIRST_STEPS = [(2, 0, 5, 1.0), (1, 0, 1, 0.6)]
_LATER_STEPS = [(2, 5, 1, 0.6), (3, 4, 3, 1.0), (1, 1, 1, 0.0), (1, 9, 2, 1.0)]


class _Encode(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        masks = {} if mask is None else {MASK: mask}
        return self.model.get_encoder()(x, **masks, return_dict=True).last_hidden_state


class _Decode(nn.Module):
    """Returns the logits, and then the `_PARTS` of each layer. An empty `past` stands for the first step."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.cache_name = cache_argument(model)

    def decode(self, input_ids: Tensor, encoded: list[Tensor], past: list[Tensor]) -> list[Tensor]:
        """`encoded` holds the encoder's states, and then its mask if it has one."""
        from transformers import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        own, cross = cache_of(past[0::4], past[1::4]), cache_of(past[2::4], past[3::4])
        cache = EncoderDecoderCache(own, cross)
        given = {"encoder_outputs": BaseModelOutput(encoded[0]), "decoder_input_ids": input_ids, self.cache_name: cache}
        if len(encoded) > 1:
            given[MASK] = encoded[1]
        logits = self.model(**given, use_cache=True, return_dict=True).logits
        layers = [layer for pair in zip(own.layers, cross.layers, strict=True) for layer in pair]
        return [logits, *(x for layer in layers for x in (layer.keys, layer.values))]


class _Project(_Decode):
    def forward(self, input_ids: Tensor, encoded: list[Tensor]) -> list[Tensor]:
        return _of_cross_attention(self.decode(input_ids, encoded, [])[1:])


class _Step(_Decode):
    def forward(self, input_ids: Tensor, encoded: list[Tensor], past: list[Tensor]) -> list[Tensor]:
        logits, *present = self.decode(input_ids, encoded, past)
        return [logits, *_of_self_attention(present)]


class _Merged(_Decode):
    """What the merged file must compute."""

    def forward(self, input_ids: Tensor, encoded: list[Tensor], past: list[Tensor], has_past: Tensor) -> list[Tensor]:
        if not has_past:
            return self.decode(input_ids, encoded, [])
        logits, *present = self.decode(input_ids, encoded, past)
        return [logits, *(x if index % 4 < 2 else x[:, :, :0] for index, x in enumerate(present))]


def _of_self_attention(cache: list[Any]) -> list[Any]:
    return [each for index, each in enumerate(cache) if index % 4 < 2]


def _of_cross_attention(cache: list[Any]) -> list[Any]:
    return [each for index, each in enumerate(cache) if index % 4 >= 2]


class _EncoderJob(PythonJob):
    """Each draw of a trial has other tokens. With the same tokens, one flipped rounding would spoil every draw."""

    def trials(self) -> list[Trial]:
        drawn = [self.like_the_data] * DRAWS
        return [trial if trial.is_rough else trial._replace(draws=drawn) for trial in super().trials()]

    def like_the_data(self, call: Call) -> Call:
        x, *masks = call.args
        if x.is_floating_point():
            return call.perturbed()
        tokens = self.example.args[0].flatten()
        return Call((tokens[torch.randint(len(tokens), x.shape)], *masks))


class _DecoderJob(PythonJob):
    """Its inputs must fit one another, so it is verified on calls that are made for it."""

    own_trials: list[Trial]

    def trials(self) -> list[Trial]:
        return self.own_trials


def is_encoder_decoder(student: nn.Module) -> bool:
    return getattr(getattr(student, "config", None), "is_encoder_decoder", False) and fallback_of(student) is not None


class EncoderDecoder:
    """The jobs that export one student. With `sizes_vary`, its pictures come in several sizes."""

    def __init__(self, student: Captured, example: Call, sizes_vary: bool) -> None:
        self._student = copy_on_cpu(student).float()
        fallback = fallback_of(self._student)
        assert fallback is not None
        self._model: Any = set_mode(fallback.model(), False)
        self._encode = set_mode(_Encode(self._model), False)
        self._decode = set_mode(_Merged(self._model), False)
        self._encoded = functools.cache(self._run_encoder)

        given = dict(zip(input_names_of(student, example), tensors_in(in_float32(example)), strict=True))
        self._tokens = given.get("decoder_input_ids", torch.zeros(1)).cpu().flatten().long()
        inputs = self._encoder_inputs({name: x.cpu() for name, x in given.items()})
        self._is_text = "input_ids" in inputs
        with quantizers_off(self._encode):
            self._source = dynamic_axes(self._encode, Call(tuple(inputs.values())), list(inputs), sizes_vary)

    def _encoder_inputs(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Two rows of the main input, with a mask if the encoder heeds one."""
        name = self._model.main_input_name
        if name not in given:
            raise ConfigError(f"the example of a {type(self._model).__name__} needs `{name}`, and has {list(given)}")
        rows = torch.arange(2) % len(given[name])
        x = given[name][rows]
        if name == "input_ids":
            length = min(max(x.shape[1], _SHORT_TEXT), _LONGEST_TEXT)
            x = x[:, torch.arange(length) % x.shape[1]].long()
            return {name: x, MASK: _padded_mask(x.shape)}
        if MASK in given:
            mask = _padded_mask(given[MASK][rows].shape)
            with torch.no_grad(), quantizers_off(self._encode):
                if not torch.equal(self._encode(x[1:], mask[1:]), self._encode(x[1:], mask[:1])):
                    return {name: x, MASK: mask}
        return {name: x}

    def encoder(self) -> ExportJob:
        inputs = dict(zip(self._source.names, self._source.free, strict=True))
        return _EncoderJob(self._student, self._encode, self._source.example, inputs, ["last_hidden_state"])

    def projection(self) -> ExportJob:
        def call(*case: Any) -> Call:
            return Call(self._call(*case).args[:2])

        with running_on_a_cache():
            traced = self._call(*_TRACED)
        inputs = {name: axes for name, axes in self._inputs(traced).items() if not name.startswith("past_")}
        outputs = _of_cross_attention(_cache_names("present", traced))
        job = _DecoderJob(self._student, set_mode(_Project(self._model), False), call(*_TRACED), inputs, outputs)
        job.own_trials = trials_of(call, [*_FIRST_STEPS, (3, 0, 1, 0.0)])
        return job

    def step(self) -> _DecoderJob:
        traced = self._call(*_TRACED)
        outputs = ["logits", *_of_self_attention(_cache_names("present", traced))]
        job = _DecoderJob(self._student, set_mode(_Step(self._model), False), traced, self._inputs(traced), outputs)
        job.own_trials = trials_of(self._call, _FIRST_STEPS + _LATER_STEPS)
        return job

    def merged(self, step: _DecoderJob) -> ExportJob:
        """A job that only verifies the merged file. Its first step gets the empty caches that Optimum gives."""

        def call(batch: int, cached: int, new: int, share: float) -> Call:
            input_ids, encoded, past = self._call(batch, cached, new, share).args
            if not cached:
                past = [x[:, :, :0] for x in past]
            return Call((input_ids, encoded, past, torch.tensor([cached > 0])))

        job = copy.copy(step)
        job.python = self._decode
        job.interface = Interface(call(*_TRACED), [*step.interface.names, SWITCH], [*step.interface.free, {}])
        job.own_trials = trials_of(call, [*_FIRST_STEPS, *_LATER_STEPS[:2]])
        return job

    def _inputs(self, traced: Call) -> Axes:
        _, encoded, _ = traced.args
        lengths = {"input_ids": (1, "decoder_sequence_length"), "encoder_hidden_states": (1, "encoder_sequence_length")}
        if len(encoded) > 1:  # A speech model's mask is as long as its sound, and the model shortens it itself.
            lengths["encoder_attention_mask"] = (1, "encoder_sequence_length" if self._is_text else "input_length")
        for name in _cache_names("past_key_values", traced):
            lengths[name] = (2, "past_decoder_sequence_length" if ".decoder." in name else "encoder_sequence_length")
        return {name: {0: "batch_size", axis: label} for name, (axis, label) in lengths.items()}

    def _run_encoder(self, share: float) -> list[Tensor]:
        """The float encoder's states for about this share of the example, and its mask if it has one."""
        lengths = {label: size for label, size in self._source.sizes.items() if label != "batch"}
        if not self._is_text:
            if share == 1:
                lengths = {}
            elif lengths:  # A sound or a picture may be too small for the encoder's strides, but not too large.
                lengths = {label: size + int(size * (1 - share) / 2) for label, size in lengths.items()}
            else:
                return self._encoded(1.0)
            share = 1
        call = self._source.resized({label: max(1, int(size * share)) for label, size in lengths.items()})
        with torch.no_grad(), quantizers_off(self._encode):
            return [call.on(self._encode), *call.args[1:]]

    def _call(self, batch: int, cached: int, new: int, share: float) -> Call:
        """Tokens of the example, with the caches that the float model gives."""
        encoded = [x[torch.arange(batch) % len(x)] for x in self._encoded(share)]
        ids = self._tokens[torch.randint(len(self._tokens), (batch, max(cached, 1) + new))]
        with torch.no_grad(), quantizers_off(self._decode):
            _, *past = self._decode.decode(ids[:, :-new], encoded, [])
        past = [(x[:, :, :cached] if index % 4 < 2 else x).contiguous() for index, x in enumerate(past)]
        return Call((ids[:, -new:].contiguous(), encoded, past))


def _cache_names(prefix: str, call: Call) -> list[str]:
    return [f"{prefix}.{index}.{part}" for index in range(len(call.args[2]) // len(_PARTS)) for part in _PARTS]


def _padded_mask(shape: torch.Size) -> Tensor:
    """The last third of the second row is padding."""
    mask = torch.ones(shape, dtype=torch.long)
    mask[1, shape[1] - shape[1] // 3 :] = 0
    return mask
