"""Encoder-decoders from end to end: the command's folder in Optimum, beside the float model in PyTorch.

`make bench-folders` puts Optimum on the path. The speech is synthetic: `espeak-ng` reads the prose of Python's help.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
SECONDS = 30  # Whisper pads every sound to this length.


def quantized(name: str, folder: Path, *options: Any) -> Path:
    """The command runs without Optimum's older transformers. A folder of an earlier run is used again."""
    if not folder.exists():
        command = [sys.executable, "-m", "fxquant", "quantize", f"hf:{name}", *map(str, options), "-o", f"{folder}/"]
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if "consumers" not in path]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, check=True)
    return folder


def t5(work: Path, options: list[str]) -> tuple[Any, Any, Path, list[Any]]:
    texts = [f"translate English to German: {text}" for text in paragraphs() if len(text) < 250]
    (work / "texts.txt").write_text("\n".join(texts[TIMED:]), "utf-8")
    folder = quantized(T5, work / "t5-small", "--text", work / "texts.txt", "--count", 64, *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    samples = [tokenizer(text, return_tensors="pt") for text in texts[:TIMED]]
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(T5), optimum.ORTModelForSeq2SeqLM, folder, samples


def whisper(work: Path, options: list[str]) -> tuple[Any, Any, Path, list[Any]]:
    texts = [text for text in paragraphs() if len(text) > 400]
    paths = [work / ("timed" if index < TIMED else "sounds") / f"{index}.wav" for index in range(TIMED + 12)]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        command = ["espeak-ng", "-w", str(path), "-v", VOICES[index % len(VOICES)]]
        subprocess.run(command, input=texts[index].encode(), check=True)
    folder = quantized(WHISPER, work / "whisper-tiny", "--audio", work / "sounds", "--count", 8, *options)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    samples = []
    for rate, sound in map(wavfile.read, paths[:TIMED]):
        sound = signal.resample_poly(sound / 2**15, RATE, rate)[: SECONDS * RATE]
        samples.append(dict(processor(sound, sampling_rate=RATE, return_tensors="pt"), language="en"))
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    return model, optimum.ORTModelForSpeechSeq2Seq, folder, samples


def timed(model: Any, sample: Any) -> tuple[float, torch.Tensor]:
    started = time.process_time()
    tokens = model.generate(**sample, max_new_tokens=LONGEST_ANSWER, num_beams=1, do_sample=False)[0]
    return time.process_time() - started, tokens


def row(make: Callable[..., Any], work: Path, options: list[str]) -> list[Any]:
    exact, loader, folder, samples = make(work, options)
    one_thread = onnxruntime.SessionOptions()
    one_thread.intra_op_num_threads = 1
    models = (exact, loader.from_pretrained(folder, session_options=one_thread))
    for model in models:
        model.generate(**samples[0], max_new_tokens=2)
    runs = [[timed(model, sample) for model in models] for sample in samples]
    seconds = [sum(run[side][0] for run in runs) / len(runs) for side in (0, 1)]
    tokens = [sum(len(run[side][1]) for run in runs) for side in (0, 1)]
    decode = transformers.AutoTokenizer.from_pretrained(folder).decode
    words = [[decode(answer, skip_special_tokens=True).split() for _, answer in run] for run in runs]
    changed = f"{sum(edits(*pair) for pair in words)} of {sum(len(wanted) for wanted, _ in words)}"
    megabytes = sum(file.stat().st_size for file in folder.glob("onnx/*")) / 1e6
    return [folder.name, megabytes, *seconds, seconds[1] / seconds[0], "{} and {}".format(*tokens), changed]


def main() -> None:
    subjects = {"t5": t5, "whisper": whisper}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other option goes to `fxquant quantize`.")
    parser.add_argument("--models", nargs="+", choices=subjects, default=list(subjects))
    parser.add_argument("--work", type=Path, default=Path("build/bench/folders"))
    options, others = parser.parse_known_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    rows = [row(subjects[name], options.work, others) for name in options.models]
    header = ["model", "MB", "PyTorch, s", "Optimum, s", "share", "tokens", "words changed"]
    print(tabulate(rows, header, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
