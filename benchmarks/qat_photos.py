"""`finetune` on a pretrained model with only a few hundred labelled photos, where training can easily do harm."""

import logging
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant as fq
from benchmarks.options import parser_with_images
from benchmarks.subjects import BATCH, Subject, open_file
from fxquant.algorithms.metrics import divergences


def labelled(subject: Subject, part: str) -> tuple[Tensor, Tensor]:
    """Each file's name begins with the number of its class."""
    labels = [int(path.name.partition("_")[0]) for path in subject.paths(part)]
    return torch.cat(list(subject.batches(part))), torch.tensor(labels)


def logits_of_file(student: nn.Module, images: Tensor) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        path = fq.export_onnx(student.cpu(), images[:2], Path(folder, "model.onnx"), input_names=["x"])
        run = open_file(path, "onnxruntime")
    return torch.cat([torch.from_numpy(run(x.numpy())) for x in images.split(BATCH)])


def main() -> None:
    parser = parser_with_images(__doc__, ["mobilenetv3_small_100.lamb_in1k"])
    parser.add_argument("--precisions", nargs="+", default=["w8a8", "w4a8"])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", default="cpu")
    options, rows = parser.parse_args(), []
    logging.basicConfig()
    logging.getLogger("fxquant").setLevel(logging.INFO)
    for name in options.models:
        subject = Subject(name, options.images)
        model, training, (images, labels) = subject.model(), labelled(subject, "calib"), labelled(subject, "val")
        with torch.no_grad():
            exact = torch.cat([model(x) for x in images.split(BATCH)])
        found = {("", "float"): exact}
        for precision in options.precisions:
            student = fq.quantize(model, images[:2], training[0].split(BATCH), precision)
            found[precision, "quantize"] = logits_of_file(student, images)
            loader = DataLoader(TensorDataset(*training), 16, shuffle=True)
            trained = fq.finetune(model, student.to(options.device), loader, options.steps)
            found[precision, "finetune"] = logits_of_file(trained, images)
        for key, logits in found.items():
            top1, agreement = ((logits.argmax(1) == x).double().mean() for x in (labels, exact.argmax(1)))
            rows.append([name, *key, f"{top1:.1%}", f"{agreement:.1%}", f"{divergences(exact, logits).mean():.3f}"])
    print(tabulate(rows, ["model", "precision", "after", "top-1", "agreement", "KL"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
