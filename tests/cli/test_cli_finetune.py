"""`--finetune`, and how it reads the names of subfolders."""

import types

import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image
from torch import tensor

from fxquant.cli.class_names import NoMapping, class_indices
from fxquant.cli.commands import main

COLOURS = """
import torch
from torch import nn
from torchvision import transforms

def build():
    head = nn.Linear(12, 3, bias=False)
    head.weight.data = torch.eye(3).repeat_interleave(4, 1) + 0.05 * torch.arange(12.0).cos()
    return nn.Sequential(nn.Flatten(), head), transforms.ToTensor()
"""


def read(answers, classes, model=None):
    """`answers` holds the class that the model gives to all pictures of each subfolder."""
    logits = {name: F.one_hot(tensor([answer] * 4), classes) for name, answer in answers.items()}
    return class_indices(model, sorted(answers), list(answers), logits)[0]


def test_names_are_read_in_the_way_that_the_model_confirms():
    numbers = {str(index): index for index in range(12)}
    in_sorted_order = {name: index for index, name in enumerate(sorted(numbers))}
    assert read(numbers, 12) == numbers and read(in_sorted_order, 12) == in_sorted_order
    assert read({"7": 7, "3": 3}, 12) == {"7": 7, "3": 3}
    model = types.SimpleNamespace(config=types.SimpleNamespace(id2label={0: "Zebra", 1: "ant", 2: "sea lion"}))
    assert read({"zebra": 0, "sea_lion": 2}, 3, model) == {"zebra": 0, "sea_lion": 2}
    assert read({"a": 0, "b": 0, "c": 2, "d": 3}, 4)["b"] == 1  # The model only confuses two classes.


@pytest.mark.parametrize(
    ("answers", "classes", "reason"),
    [
        ({"cat": 1, "dog": 0}, 2, "only 0%"),
        ({"cat": 0, "dog": 2}, 3, "2 subfolders for the model's 3 classes"),
        ({"a": 0, "b": 1, "c": 2, "d": 4, "e": 3}, 5, "`d` is class 3"),
        ({"1": 0, "2": 1}, 3, "only 0%"),
    ],
)
def test_a_reading_that_the_model_contradicts_is_refused(answers, classes, reason):
    with pytest.raises(NoMapping, match=reason):
        read(answers, classes)


@pytest.mark.parametrize(("names", "said"), [("abc", "labels from 3 subfolders"), ("bca", "not used as labels")])
def test_the_command_says_which_labels_it_trains_on(names, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "colours.py").write_text(COLOURS)
    for channel, name in enumerate(names):
        (tmp_path / "images" / name).mkdir(parents=True)
        (tmp_path / "images" / name / "broken.png").write_text("no image")
        for number, pixels in enumerate(np.random.default_rng(channel).integers(0, 150, (12, 2, 2, 3), np.uint8)):
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(tmp_path / "images" / name / f"{number}.png")
    words = "quantize colours.py:build --images images -o out.safetensors --finetune 3 --checkpoint kept"
    assert main(words.split()) == 0
    messages = capsys.readouterr().err
    assert said in messages and messages.count("skipped") == 3
    assert "training on 32 images" in messages or names == "bca"  # The report's four are left out.
    assert list(tmp_path.glob("kept/finetune.*"))
