"""How many of a detector's boxes its quantized file keeps, and how long the export takes."""

import argparse
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from PIL import Image
from tabulate import tabulate
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

import fxquant as fq
from benchmarks.measures import in_turns
from benchmarks.options import parser_with_images

CONFIDENCE, OVERLAP = 0.7, 0.5


class _Detections(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.detector = transformers.AutoModelForObjectDetection.from_pretrained(name)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        result = self.detector(x)
        return {"logits": result.logits, "boxes": result.pred_boxes}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, pictures: list[Tensor]) -> None:
        self.feeds = iter({"x": x.numpy()} for x in pictures)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def _pictures(name: str, folder: Path, count: int, side: int) -> list[Tensor]:
    processor, paths = transformers.AutoImageProcessor.from_pretrained(name), sorted(folder.iterdir())
    pictures = (Image.open(paths[index * len(paths) // count]).convert("RGB") for index in range(count))
    return [
        processor(each, size={"height": side, "width": side}, return_tensors="pt").pixel_values for each in pictures
    ]


def _confident(logits: Tensor, boxes: Tensor, least: float) -> tuple[Tensor, Tensor]:
    scores, labels = logits[0].softmax(-1)[:, :-1].max(-1)
    return labels[scores > least], box_convert(boxes[0, scores > least], "cxcywh", "xyxy")


def _matched(wanted: list[Tensor], found: list[Tensor]) -> Tensor:
    """Those of `wanted` that `found` has too, and all of `wanted`."""
    (labels, boxes), (other_labels, other_boxes) = _confident(*wanted, CONFIDENCE), _confident(*found, 0.5)
    is_same = (box_iou(boxes, other_boxes) > OVERLAP) & (labels[:, None] == other_labels)
    return torch.tensor([int(is_same.any(1).sum()), len(labels)])


def _measure(name: str, options: argparse.Namespace, folder: Path) -> None:
    model, paths = _Detections(name).eval(), {tool: folder / f"{tool}.onnx" for tool in ("float", "static", "fxquant")}
    data, held_out = (_pictures(name, options.images / part, options.count, options.size) for part in ("calib", "val"))
    pair, started = torch.cat(data[:2]), time.process_time()
    torch.onnx.export(
        model, (pair,), paths["float"], dynamic_shapes=({0: "batch"},), external_data=False, verbose=False
    )
    seconds = time.process_time() - started
    student, started = fq.quantize(model, data[0], data), time.process_time()
    fq.export_onnx(student, data[0], paths["fxquant"])
    print(f"{name}: the export takes {(time.process_time() - started) / seconds:.2f} times as long as torch's of float")
    settings = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(onnx.load(paths["float"]), paths["static"], _Reader(data), **settings)
    (one_thread := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    sessions = {tool: onnxruntime.InferenceSession(path, one_thread) for tool, path in paths.items()}
    results = {
        tool: [list(map(torch.as_tensor, session.run(None, {"x": x.numpy()}))) for x in held_out]
        for tool, session in sessions.items()
    }
    times = in_turns({tool: lambda s=s: s.run(None, {"x": data[0].numpy()}) for tool, s in sessions.items()}, 5)
    rows = []
    for tool, own in results.items():
        kept, wanted = sum(map(_matched, results["float"], own)).tolist()
        right, given = sum(map(_matched, own, results["float"])).tolist()
        size = paths[tool].stat().st_size / 1e6
        rows.append((tool, f"{kept} of {wanted}", given - right, f"{size:.0f}", f"{times[tool] / times['float']:.2f}"))
    print(tabulate(rows, ("", "kept", "invented", "MB", "time"), "github"))


def main() -> None:
    parser = parser_with_images(__doc__, ["facebook/detr-resnet-50"])
    parser.add_argument("--count", type=int, default=24, help="pictures to calibrate on, and as many to score")
    parser.add_argument("--size", type=int, default=384)
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            _measure(name, options, Path(folder))


if __name__ == "__main__":
    main()
