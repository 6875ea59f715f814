"""`-o FOLDER/`, encoder-decoders and `--audio`."""

import re

import numpy as np
import pretrained_models as models
import pytest
import torch
from PIL import Image

from fxquant.cli import main
from fxquant.cli.options import parse
from fxquant.cli.sounds import find_sounds, read_clips
from fxquant.cli.subjects import subject_of
from fxquant.errors import DataError

soundfile = pytest.importorskip("soundfile")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sounds").mkdir()
    (tmp_path / "text.txt").write_text("\n".join(models.TEXTS * 8))
    return tmp_path


def tone(hertz, seconds, rate):
    return np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate) / 2


def decibels(capsys):
    return float(re.search(r"output SNR \(dB\) +(\S+)", capsys.readouterr().out)[1])


def test_sounds_are_cut_mixed_and_resampled_and_bad_files_are_named(home, capsys):
    high, low = tone(12_000, 2.5, 44_100), tone(440, 2.5, 44_100)
    soundfile.write("sounds/stereo.FLAC", np.stack([low + high / 2, low], 1), 44_100)
    soundfile.write("sounds/click.wav", low[:100], 44_100)
    soundfile.write("sounds/nan.wav", low[:20_000] * np.nan, 44_100, subtype="FLOAT")
    for name in ("broken.wav", "memo.m4a", "._stereo.wav", "notes.txt"):
        (home / "sounds" / name).write_text("no sound")
    clips = list(read_clips(find_sounds(home / "sounds"), 16_000, 1, 10))
    assert [len(clip) for clip in clips] == [16_000, 16_000, 8_000]
    assert np.abs(clips[1] - tone(440, 1, 16_000))[500:-500].max() < 1e-3  # The high tone leaves no alias.
    said = capsys.readouterr().err
    assert all(name in said for name in ("click.wav", "nan.wav", "broken.wav", ".m4a")) and "._" not in said
    with pytest.raises(DataError, match="none of the 1 sound files"):
        list(read_clips([home / "sounds/broken.wav"], 16_000, 1, 10))
    with pytest.raises(DataError, match="no sound files"):
        (home / "empty").mkdir()
        find_sounds(home / "empty")


@pytest.mark.slow
def test_a_speech_model_becomes_a_folder_that_compare_runs(home, capsys):
    models.saved(models.whisper(layers=1), home / "model")
    tones = [tone(hertz, 0.1, 8_000) for hertz in np.random.default_rng(0).uniform(100, 3_500, 40)]
    soundfile.write("sounds/tones.wav", np.concatenate(tones), 8_000)
    command = ["hf:model", "--audio", "sounds"]
    assert main(["quantize", *command, "--precision", "w8a8-dynamic", "--min-snr-db", "none", "-o", "out/"]) == 0
    assert re.search(r"for one sound and an answer of \d+ tokens", capsys.readouterr().out)
    assert (home / "out/preprocessor_config.json").exists() and (home / "out/tokenizer.json").exists()
    assert main(["compare", *command, "out"]) == 0 and 10 < decibels(capsys) < 70


@pytest.mark.slow
def test_an_embedders_folder_has_the_tokens_that_the_tools_pool(home, capsys):
    models.saved_embedder(home / "model")
    command = ["hf:model", "--text", "text.txt", "--length", "8"]
    assert main(["quantize", *command, "-o", "out/"]) == 0 and (home / "out/1_Pooling/config.json").exists()
    assert main(["compare", *command, "out/"]) == 0 and 20 < decibels(capsys) < 70


@pytest.mark.slow
def test_the_decoder_reads_the_files_target_or_else_the_models_answer(home):
    model = models.saved(models.bart(), home / "model")
    (home / "text.txt").write_text("a source\tits target\nno target here\nnone")
    given, *generated = subject_of(parse(["quantize", "hf:model", "--text", "text.txt", "-o", "out/"])).batches
    assert models.tokenizer().decode(given["decoder_input_ids"][0]) == "<s>its targe"
    for sample in generated:
        assert torch.equal(model(**sample).logits.argmax(2)[:, :-1], sample["decoder_input_ids"][:, 1:])

    models.saved(models.trocr(), home / "reader")
    Image.new("RGB", (40, 20)).save("sounds/line.png")
    (sample,) = subject_of(parse(["quantize", "hf:reader", "--images", "sounds", "-o", "out/"])).batches
    assert sample["pixel_values"].shape == (1, 3, 32, 32) and sample["decoder_input_ids"].shape[1] > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("hf:model -o model/", "fxquant did not write it"),
        ("hf:model -o t5.onnx", "name a folder, such as t5/"),
        ("hf:model -o out/ --report out/report.json", "lies in the other"),
        ("hf:model -o out/ --last-logits", "is for a causal language model"),
        ("torchvision:resnet18 -o out/", "only a model named hf:NAME"),
    ],
)
def test_a_mistake_is_refused_before_the_long_work(words, message, home, capsys):
    if words.startswith("hf:"):
        models.saved(models.t5(), home / "model")
        (home / "text.txt").write_text("a source\tits target")
        words += " --text text.txt"
    assert main(["quantize", *words.split()]) == 1 and message in capsys.readouterr().err
    assert not (home / "out").exists()
