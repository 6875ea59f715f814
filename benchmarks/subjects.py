"""The pretrained models, their images, and the runtimes that run their files."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

BATCH = 8
RESNET18, MOBILENET_V2, VIT = "resnet18.a1_in1k", "mobilenetv2_100.ra_in1k", "google/vit-base-patch16-224"
CNNS = [RESNET18, "resnet50.a1_in1k", MOBILENET_V2, "efficientnet_b0.ra_in1k", "mobilenetv3_small_100.lamb_in1k"]

DEIT = "deit_tiny_patch16_224.fb_in1k"
MORE_FAMILIES = [
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "regnety_002.pycls_in1k",
    "efficientnet_lite0.ra_in1k",
    "convnext_atto.d2_in1k",
    "densenet121.ra_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
]
"""The defaults were not tuned on RegNetY, ConvNeXt or DenseNet."""

# A transformer is slower to run, so it gets only every fourth image for calibration and every second for scoring.
_TRANSFORMER_STRIDES = {"calib": 4, "val": 2}


class _Logits(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x).logits


class Subject:
    """A timm model, or a Hugging Face image classifier if its name has a slash. A transformer gets fewer images."""

    def __init__(self, name: str, images: Path) -> None:
        self.name = name
        self.images = images
        self.is_timm = "/" not in name
        self.is_transformer = any("Attention" in type(module).__name__ for module in self._skeleton().modules())

    def _skeleton(self) -> nn.Module:
        """The model's modules, with no weights loaded or initialized."""
        if self.is_timm:
            with torch.device("meta"):
                return timm.create_model(self.name)
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.name)
        with torch.device("meta"):
            return transformers.AutoModelForImageClassification.from_config(config)

    def paths(self, part: str) -> list[Path]:
        found = sorted(p for p in (self.images / part).iterdir() if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
        return found[:: _TRANSFORMER_STRIDES[part]] if self.is_transformer else found

    def model(self) -> nn.Module:
        if self.is_timm:
            return timm.create_model(self.name, pretrained=True).eval()
        import transformers

        return _Logits(transformers.AutoModelForImageClassification.from_pretrained(self.name)).eval()

    def batches(self, part: str) -> Iterator[Tensor]:
        if not self.is_timm:
            import transformers

            processor = transformers.AutoImageProcessor.from_pretrained(self.name)
            normalize = transforms.Normalize(processor.image_mean, processor.image_std)
        else:
            config = timm.get_pretrained_cfg(self.name)
            normalize = transforms.Normalize(config.mean, config.std)
        steps = transforms.Compose(
            [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalize]
        )
        paths = self.paths(part)
        for start in range(0, len(paths), BATCH):
            yield torch.stack([steps(Image.open(path).convert("RGB")) for path in paths[start : start + BATCH]])


def open_file(path: Path, runtime: str) -> Callable[[np.ndarray], np.ndarray]:
    """The file as a function, on one thread."""
    if runtime == "openvino":
        import openvino

        options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        model = openvino.Core().read_model(path)
        model.reshape([1, 3, 224, 224])
        compiled = openvino.compile_model(model, "CPU", options)
        return lambda x: np.concatenate([compiled(image[None])[0] for image in x])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]
