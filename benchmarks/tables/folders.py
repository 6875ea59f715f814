"""Encoder-decoders from end to end: the command's folder in Optimum, beside the float model in PyTorch.

The speech is synthetic: `espeak-ng` reads the prose of Python's help.
"""

import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean
from typing import Any

import transformers
from scipy import signal
from scipy.io import wavfile

from benchmarks.bench import Bench, Table
from benchmarks.measures import on_one_thread
from benchmarks.prose import paragraphs
from benchmarks.speech import RATE, VOICES, edits

T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
_TIMED = 8
_LONGEST_ANSWER = 128


def _to_translate() -> list[str]:
    return [f"translate English to German: {text}" for text in paragraphs() if len(text) < 250]


def _spoken(texts: list[str], folder: Path) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"{index}.wav" for index in range(len(texts))]
    for index, (text, path) in enumerate(zip(texts, paths, strict=True)):
        subprocess.run(["espeak-ng", "-w", path, "-v", VOICES[index % len(VOICES)]], input=text.encode(), check=True)
    return paths


def by_the_command(folder: Path, name: str, count: int) -> None:
    if name == T5:
        (folder / "texts.txt").write_text("\n".join(_to_translate()[_TIMED:]), "utf-8")
        data = ["--text", folder / "texts.txt"]
    else:
        _spoken([text for text in paragraphs() if len(text) > 400][8:20], folder / "sounds")
        data = ["--audio", folder / "sounds"]
    command = ["fxquant", "quantize", f"hf:{name}", *data, "--count", str(count), "-o", f"{folder}/out/"]
    subprocess.run([sys.executable, "-m", *command], check=True)


def _speech(texts: list[str], folder: Path, exported: Path) -> list[Any]:
    processor, samples = transformers.AutoProcessor.from_pretrained(exported), []
    for rate, sound in map(wavfile.read, _spoken(texts, folder)):
        sound = signal.resample_poly(sound / 2**15, RATE, rate)
        samples.append(dict(processor(sound, sampling_rate=RATE, return_tensors="pt"), language="en"))
    return samples


def _words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def generate_in_turns(folder: Path, name: str, exported: Path, count: int) -> dict[str, Any]:
    """Whisper's right answers are the spoken texts. T5's are the float model's answers."""
    from optimum import onnxruntime as optimum

    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    if name == T5:
        right, samples = None, [tokenizer(text, return_tensors="pt") for text in _to_translate()[:count]]
        in_float, loader = transformers.AutoModelForSeq2SeqLM, optimum.ORTModelForSeq2SeqLM
    else:
        # These take about 20 seconds to read, and have no code in them.
        right = [text for text in paragraphs() if 250 < len(text) <= 400 and not re.search(r'["*_]', text)][:count]
        samples = _speech(right, folder / "sounds", exported)
        in_float, loader = transformers.AutoModelForSpeechSeq2Seq, optimum.ORTModelForSpeechSeq2Seq
    models = {
        "float": in_float.from_pretrained(name),
        "ours": loader.from_pretrained(exported, session_options=on_one_thread()),
    }

    seconds, answers = {label: [] for label in models}, {label: [] for label in models}
    for model in models.values():
        model.generate(**samples[0], max_new_tokens=2)
    for sample in samples:
        for label, model in models.items():
            started = time.perf_counter()
            tokens = model.generate(**sample, max_new_tokens=_LONGEST_ANSWER, num_beams=1, do_sample=False)[0]
            seconds[label].append(time.perf_counter() - started)
            answers[label].append(_words_of(tokenizer.decode(tokens, skip_special_tokens=True)))
    wanted = list(map(_words_of, right)) if right else answers["float"]
    return {
        "seconds": {label: mean(own) for label, own in seconds.items()},
        "errors": {label: sum(map(edits, wanted, own)) for label, own in answers.items()},
        "words": sum(map(len, wanted)),
    }


def folders(bench: Bench) -> Table:
    table = Table(["Model", "Seconds", "Ratio", "Word errors", "Words"])
    for name, count in ((T5, 32), (WHISPER, 4)):
        exported = bench.run(by_the_command, name, bench.sized(count, 2))["folder"] / "out"
        found = bench.run(generate_in_turns, name, exported, bench.sized(_TIMED, 1), alone=True, needs="optimum")
        seconds, errors = found["seconds"], found["errors"]
        times = [f"{seconds['float']:.2f} → {seconds['ours']:.2f}", f"{seconds['ours'] / seconds['float']:.2f}"]
        table.rows.append(
            [name.partition("/")[2], *times, f"{errors['float']} → {errors['ours']}", str(found["words"])]
        )
    return table
