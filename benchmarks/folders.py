"""Encoder-decoders from end to end: the command's folder in Optimum, beside the float model in PyTorch.

`make bench-folders` puts Optimum on the path. The speech is synthetic: `espeak-ng` reads the prose of Python's help.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import onnxruntime
import torch
import transformers
from optimum import onnxruntime as optimum
from scipy import signal
from scipy.io import wavfile
from tabulate import tabulate

from benchmarks.prose import paragraphs
from benchmarks.speech import RATE, VOICES, edits

T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
TIMED = 8
LONGEST_ANSWER = 128


def quantized(name: str, folder: Path, *options: Any) -> Path:
    """The command runs without Optimum's older transformers. A folder of an earlier run is used again."""
    if not folder.exists():
        command = [sys.executable, "-m", "fxquant", "quantize", f"hf:{name}", *map(str, options), "-o", f"{folder}/"]
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if "consumers" not in path]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, check=True)
    return folder


class Subject(NamedTuple):
    model: Any
    loader: Any
    folder: Path
    samples: list[Any]
    texts: list[str] | None = None
    """The right answers. Without them, the float model's answers count as right."""


def t5(work: Path, options: list[str]) -> Subject:
    texts = [f"translate English to German: {text}" for text in paragraphs() if len(text) < 250]
    (work / "texts.txt").write_text("\n".join(texts[TIMED:]), "utf-8")
    folder = quantized(T5, work / "t5-small", "--text", work / "texts.txt", "--count", 64, *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    samples = [tokenizer(text, return_tensors="pt") for text in texts[:TIMED]]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    return Subject(model, optimum.ORTModelForSeq2SeqLM, folder, samples)


def spoken(texts: dict[int, str], folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    for index, text in texts.items():
        command = ["espeak-ng", "-w", str(folder / f"{index}.wav"), "-v", VOICES[index % len(VOICES)]]
        subprocess.run(command, input=text.encode(), check=True)
    return [folder / f"{index}.wav" for index in texts]


def whisper(work: Path, options: list[str]) -> Subject:
    long_texts = [text for text in paragraphs() if len(text) > 400]
    spoken({index: long_texts[index] for index in range(8, 20)}, work / "sounds")
    folder = quantized(WHISPER, work / "whisper-tiny", "--audio", work / "sounds", "--count", 8, *options)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    # These take about 20 seconds to read, and have no code in them.
    texts = [text for text in paragraphs() if 250 < len(text) <= 400 and not re.search(r'["*_]', text)][:TIMED]
    samples = []
    for rate, sound in map(wavfile.read, spoken(dict(enumerate(texts)), work / "timed")):
        sound = signal.resample_poly(sound / 2**15, RATE, rate)
        samples.append(dict(processor(sound, sampling_rate=RATE, return_tensors="pt"), language="en"))
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    return Subject(model, optimum.ORTModelForSpeechSeq2Seq, folder, samples, texts)


def timed(model: Any, sample: Any) -> tuple[float, float, torch.Tensor]:
    """The seconds in all, the seconds in the encoder and the decoder alone, and the answer."""
    inside = []

    def watched(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            started = time.process_time()
            result = forward(*args, **kwargs)
            inside.append(time.process_time() - started)
            return result

        return run

    parts = (model.get_encoder(), model)
    for part in parts:
        part.forward = watched(part.forward)
    started = time.process_time()
    tokens = model.generate(**sample, max_new_tokens=LONGEST_ANSWER, num_beams=1, do_sample=False)[0]
    seconds = time.process_time() - started
    for part in parts:
        del part.forward
    return seconds, sum(inside), tokens


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def rows_of(name: str, subject: Subject) -> list[list[Any]]:
    one_thread = onnxruntime.SessionOptions()
    one_thread.intra_op_num_threads = 1
    loaded = subject.loader.from_pretrained(subject.folder, session_options=one_thread)
    models = {"PyTorch": subject.model, "Optimum": loaded}
    for model in models.values():
        model.generate(**subject.samples[0], max_new_tokens=2)
    turns = [[timed(model, sample) for model in models.values()] for sample in subject.samples]
    decode = transformers.AutoTokenizer.from_pretrained(subject.folder).decode
    right = subject.texts or [decode(turn[0][2], skip_special_tokens=True) for turn in turns]
    rows = []
    for label, runs in zip(models, zip(*turns, strict=True), strict=True):
        seconds, inside, answers = zip(*runs, strict=True)
        texts = [decode(answer, skip_special_tokens=True) for answer in answers]
        errors = sum(edits(words_of(wanted), words_of(found)) for wanted, found in zip(right, texts, strict=True))
        errors_of_all = f"{errors} of {sum(len(words_of(text)) for text in right)}"
        rows.append([name, label, mean(seconds), mean(inside), sum(map(len, answers)), errors_of_all])
    return rows


def main() -> None:
    subjects = {"t5": t5, "whisper": whisper}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other option goes to `fxquant quantize`.")
    parser.add_argument("--models", nargs="+", choices=subjects, default=list(subjects))
    parser.add_argument("--work", type=Path, default=Path("build/bench/folders"))
    options, others = parser.parse_known_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    rows = [row for name in options.models for row in rows_of(name, subjects[name](options.work, others))]
    header = ["model", "in", "seconds", "of those, in the model", "tokens", "word errors"]
    print(tabulate(rows, header, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
