"""Speech models beside `quantize_dynamic`. The speech is synthetic: `espeak-ng` reads the prose of Python's help."""

import functools
import io
import subprocess
import warnings
from collections.abc import Callable

import numpy as np
import torch
import transformers
from scipy import signal
from scipy.io import wavfile
from torch import Tensor, nn

from benchmarks.prose import paragraphs
from benchmarks.versus_dynamic import Run, Subject, kl, main, noise

RATE, SECONDS, CLIPS, HELD_OUT = 16_000, 5, 32, 16
WHISPER, TOKENS = "openai/whisper-tiny", 28
VOICES = ["en-us", "en-gb", "en-us+f3", "en-gb-x-rp+m3"]


@functools.cache
def clips() -> list[np.ndarray]:
    found = []
    warnings.simplefilter("ignore", wavfile.WavFileWarning)  # a stream has no length in its header
    for number, text in enumerate(paragraphs()[: CLIPS + HELD_OUT]):
        command = ["espeak-ng", "--stdout", "-s", "150", "-v", VOICES[number % len(VOICES)]]
        rate, sound = wavfile.read(
            io.BytesIO(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
        )
        found.append(np.resize(signal.resample_poly(sound / 2**15, RATE, rate), RATE * SECONDS).astype(np.float32))
    return found


def edits(wanted: list[str], found: list[str]) -> int:
    row = list(range(len(found) + 1))
    for word in wanted:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(found):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (word != other)))
    return row[-1]


def _word_errors(transcribe: Callable[[Run], list[str]]) -> Callable[[Run, Run], str]:
    transcribe = functools.cache(transcribe)

    def measure(exact: Run, other: Run) -> str:
        pairs = [(a.split(), b.split()) for a, b in zip(transcribe(exact), transcribe(other), strict=True)]
        return f"{sum(edits(*pair) for pair in pairs)} word errors in {sum(len(wanted) for wanted, _ in pairs)}"

    return measure


def wav2vec2(name: str) -> Subject:
    model = transformers.AutoModelForCTC.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    rows = [{"input_values": x[None]} for x in processor(clips(), sampling_rate=RATE, return_tensors="pt").input_values]
    errors = _word_errors(lambda run: [processor.decode(run(row)[0][0].argmax(1)) for row in rows[CLIPS:]])
    return Subject(model, rows[:CLIPS], rows[CLIPS:], kl, {"input_values": {1: "length"}}, errors)


class _Decoder(nn.Module):
    def __init__(self, whole: nn.Module) -> None:
        super().__init__()
        self.decoder, self.head = whole.model.decoder, whole.proj_out

    def forward(self, ids: Tensor, states: Tensor) -> Tensor:
        return self.head(self.decoder(ids, encoder_hidden_states=states, use_cache=False)[0])


@torch.no_grad()
def whisper(name: str) -> Subject:
    """One half is quantized. For the word errors, the other is float."""
    whole = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor, encoder, decoder = (
        transformers.AutoProcessor.from_pretrained(WHISPER),
        whole.model.encoder,
        _Decoder(whole).eval(),
    )
    features = processor(clips(), sampling_rate=RATE, return_tensors="pt").input_features.split(1)
    words = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    start, end = torch.tensor([processor.tokenizer.convert_tokens_to_ids(words)]), processor.tokenizer.eos_token_id

    def greedily(step: Callable[[Tensor, Tensor], Tensor], states: Tensor) -> Tensor:
        ids = start
        while ids.shape[1] < TOKENS and ids[0, -1] != end:
            ids = torch.cat([ids, step(ids, states)[:, -1:].argmax(2)], 1)
        return ids

    def text(step: Callable[[Tensor, Tensor], Tensor], states: Tensor) -> str:
        return processor.decode(greedily(step, states)[0], skip_special_tokens=True)

    if name.endswith("encoder"):
        rows = [{"input_features": x} for x in features]
        errors = _word_errors(torch.no_grad()(lambda run: [text(decoder, run(row)[0]) for row in rows[CLIPS:]]))
        return Subject(encoder, rows[:CLIPS], rows[CLIPS:], noise, more=errors)
    rows = [{"ids": greedily(decoder, states), "states": states} for states in (encoder(x)[0] for x in features)]
    errors = _word_errors(lambda run: [text(lambda *inputs: run(inputs)[0], row["states"]) for row in rows[CLIPS:]])
    return Subject(decoder, rows[:CLIPS], rows[CLIPS:], kl, {"ids": {1: "length"}}, errors)


SUBJECTS = {f"{WHISPER}-encoder": whisper, f"{WHISPER}-decoder": whisper, "facebook/wav2vec2-base-960h": wav2vec2}

if __name__ == "__main__":
    main(SUBJECTS, __doc__)
