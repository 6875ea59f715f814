"""One student's file that takes uint8 frames, beside its file that takes floats: their times and their KL divergence.

The file that takes floats leaves the normalization to its caller. The last line has the time of that, in torch.
"""

import tempfile
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, fx, nn

import fxquant as fq
from benchmarks.options import parser_with_images
from benchmarks.subjects import RESNET18, Subject
from fxquant.export.checking import outputs_of
from fxquant.graph.calls import Call
from fxquant.integrations.descriptions import own_preprocessing
from fxquant.runtimes.catalog import built_in
from fxquant.runtimes.timing import file_timer, in_turns

MODELS = [RESNET18, "mobilenetv3_small_100.lamb_in1k"]
TARGETS = ["onnxruntime", "openvino", "litert", "executorch"]
_CALIBRATION_IMAGES = 32
_SCORED_BATCHES = 4
_ROUNDS = 20


@torch.no_grad()
def measure(model: nn.Module, student: fx.GraphModule, target: str, x: Tensor, folder: Path) -> list[float]:
    """The milliseconds on floats and on frames, and then the KL divergence on each. `student` takes floats so far."""
    runtime, preprocessing = built_in(target), own_preprocessing(model)
    assert preprocessing is not None
    variants = {
        "floats": (student, x),
        "frames": (fq.passes.Describe(preprocessing)(student), preprocessing.to_frames(x)),
    }
    expected = model(x).log_softmax(1)
    timers, divergences = [], []
    for name, (variant, inputs) in variants.items():
        path = runtime.export(variant, x[:1], folder / f"{name}{runtime.suffix}", free_batch=False, verify=False)
        run = runtime.load_with_threads(path, 1)
        logits = torch.cat([outputs_of(run, [sample])[0] for sample in inputs.split(1)])
        divergences.append(float(F.kl_div(logits.log_softmax(1), expected, reduction="batchmean", log_target=True)))
        timers.append(file_timer(runtime, run, Call.of(inputs[:1])))
    return [*(1000 * seconds for seconds in in_turns(timers, _ROUNDS)), *divergences]


def main() -> None:
    parser = parser_with_images(__doc__, MODELS)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for name in options.models:
        subject = Subject(name, options.images, _CALIBRATION_IMAGES)
        model, data = subject.model(), list(subject.batches("calib"))
        x = torch.cat([batch for _, batch in zip(range(_SCORED_BATCHES), subject.batches("val"), strict=False)])
        for target in options.targets:
            student = fq.quantize(model, x[:1], data, target=target, min_snr_db=None)
            with tempfile.TemporaryDirectory() as folder:
                rows.append([name, target, *measure(model, student, target, x, Path(folder))])
    print(tabulate(rows, ["model", "target", "ms, floats", "ms, frames", "KL, floats", "KL, frames"], floatfmt=".3g"))
    preprocessing = fq.Preprocessing([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    frame = preprocessing.to_frames(x[:1])
    seconds = min(timeit.repeat(lambda: preprocessing(frame), number=1, repeat=10 * _ROUNDS))
    print(f"Normalizing one frame of {list(frame.shape[1:])} in torch takes {1000 * seconds:.2f} ms")


if __name__ == "__main__":
    main()
