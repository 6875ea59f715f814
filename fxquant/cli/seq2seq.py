"""The samples of an encoder-decoder. The decoder reads the file's targets, or else what the float model generates."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxquant.cli.corpus import Texts
from fxquant.cli.sampling import BATCH, spread
from fxquant.running.progress import progress

Sample = dict[str, Any]
"""The model's arguments for a batch of one, which therefore has no padding."""

_LONGEST_SOURCE = 512  # Most of these models were trained on no more tokens.
_LONGEST_TARGET = 128  # This holds half a minute of speech, or a summary.


def text_sources(rows: list[Texts], tokenizer: Any, longest: float, most: int) -> tuple[list[Sample], list[Any]]:
    """The encoder's inputs for up to `most` rows, and the tokens of each row's target, or None where it has none."""
    chosen = [rows[index] for index in spread(len(rows), most)]
    options = {"truncation": True, "return_tensors": "pt", "return_attention_mask": True}
    sources, targets = [], []
    for source, *others in chosen:
        tokens = tokenizer(source, max_length=int(min(longest, _LONGEST_SOURCE)), **options)
        sources.append({name: tokens[name] for name in ("input_ids", "attention_mask")})
        target = tokenizer(text_target=others[0], max_length=_LONGEST_TARGET, **options) if others else None
        targets.append(target and target["input_ids"])
    return sources, targets


@torch.no_grad()
def with_decoder_inputs(model: Any, sources: list[Sample], targets: list[Any] | None = None) -> list[Sample]:
    """Each source with the tokens that the decoder reads beside it."""
    longest = _longest_target(model)
    tokens = {index: _shifted(model, ids) for index, ids in enumerate(targets or ()) if ids is not None}
    others = sorted(set(range(len(sources))) - tokens.keys(), key=lambda index: _batch_key(sources[index]))
    batches = []
    for _, group in itertools.groupby(others, key=lambda index: _batch_key(sources[index])[0]):
        indices = list(group)
        batches += [indices[start : start + BATCH] for start in range(0, len(indices), BATCH)]
    for indices in progress(batches, "generating"):
        tokens |= zip(indices, _generated(model, [sources[index] for index in indices], longest), strict=True)
    return [
        source | {"decoder_input_ids": tokens[index][:, :longest], "use_cache": False}
        for index, source in enumerate(sources)
    ]


def _longest_target(model: Any) -> int:
    config = getattr(model.config, "decoder", model.config)
    limits = [getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings")]
    return min([_LONGEST_TARGET, *filter(None, limits)])


def _shifted(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)
    return torch.cat([torch.tensor([[model.generation_config.decoder_start_token_id]]), labels[:, :-1]], 1)


def _batch_key(source: Sample) -> tuple[list[int], int]:
    """Texts can be padded, and are best sorted by length. Other inputs share a batch only if their shapes agree."""
    x = next(iter(source.values()))
    return ([], x.shape[1]) if "input_ids" in source else (list(x.shape), 0)


def _generated(model: Any, sources: list[Sample], longest: int) -> list[Tensor]:
    """Each greedy answer with the prompt before it, up to its end token. It has two tokens at the least."""
    batch = {
        name: torch.nn.utils.rnn.pad_sequence([source[name][0] for source in sources], batch_first=True)
        for name in sources[0]
    }
    batch = {name: x.to(model.device) for name, x in batch.items()}
    greedy = {"max_length": longest, "max_new_tokens": None, "num_beams": 1, "do_sample": False}
    with _without_advice():  # Without the dict, a model may drop its prompt from the answer.
        answers = model.generate(**batch, **greedy, return_dict_in_generate=True)
    ends = model.generation_config.eos_token_id
    ends = torch.tensor([] if ends is None else ends, dtype=torch.long)
    found = []
    for answer in answers["sequences"].cpu():
        is_end = torch.isin(answer, ends)
        is_end[:2] = False  # Some models start with their end token.
        found.append(answer[None, : int(is_end.int().argmax()) if is_end.any() else len(answer)])
    return found


@contextmanager
def _without_advice() -> Iterator[None]:
    """transformers gives advice on the options of `generate`, which the user did not choose."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
