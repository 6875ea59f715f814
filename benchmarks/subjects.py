"""The pretrained models, their images, and the runtimes that run their files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from benchmarks.measures import on_one_thread

BATCH = 8
RESNET18 = "resnet18.a1_in1k"
MOBILENET_V2 = "mobilenetv2_100.ra_in1k"
EFFICIENTNET = "efficientnet_b0.ra_in1k"
MOBILENET_V3 = "mobilenetv3_small_100.lamb_in1k"
DEIT = "deit_tiny_patch16_224.fb_in1k"
CONVNEXT = "convnext_atto.d2_in1k"
TINY = "test_resnet.r160_in1k"
CNNS = [RESNET18, MOBILENET_V2, EFFICIENTNET, MOBILENET_V3]
TITLES = {
    RESNET18: "ResNet-18",
    MOBILENET_V2: "MobileNetV2",
    EFFICIENTNET: "EfficientNet-B0",
    MOBILENET_V3: "MobileNetV3-Small",
    DEIT: "DeiT-Tiny",
    CONVNEXT: "ConvNeXt-Atto",
    TINY: "timm's smallest ResNet",
}

# These come with scikit-image. They are textures, scans, and pictures from microscopes and telescopes.
_UNLIKE_PHOTOS = (
    *("brick.png", "grass.png", "gravel.png", "page.png", "text.png", "coins.png"),
    *("cell.png", "ihc.png", "microaneurysms.png", "retina.jpg", "moon.png", "hubble_deep_field.jpg"),
)

# A transformer is slower to run, so by default it gets every fourth image for calibration and every second for scoring.
_TRANSFORMER_STRIDES = {"calib": 4, "val": 2}


class _Logits(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x).logits


@dataclass
class Subject:
    """A timm model, or a Hugging Face image classifier if its name has a slash."""

    name: str
    images: Path
    calibrated: int | None = None
    """How many images of calib/ to take, spread evenly."""
    scored: int | None = None
    """How many images of val/ to take."""

    @property
    def title(self) -> str:
        return TITLES.get(self.name, self.name)

    @property
    def is_timm(self) -> bool:
        return "/" not in self.name

    @cached_property
    def is_transformer(self) -> bool:
        return any("Attention" in type(module).__name__ for module in self._skeleton().modules())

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
        if count := {"calib": self.calibrated, "val": self.scored}[part]:
            return found[:: max(1, len(found) // count)][:count]
        return found[:: _TRANSFORMER_STRIDES[part]] if self.is_transformer else found

    def model(self) -> nn.Module:
        if self.is_timm:
            return timm.create_model(self.name, pretrained=True).eval()
        import transformers

        return _Logits(transformers.AutoModelForImageClassification.from_pretrained(self.name)).eval()

    def _as_tensor(self) -> Callable[[Image.Image], Tensor]:
        if self.is_timm:
            config = timm.get_pretrained_cfg(self.name)
            mean, std = config.mean, config.std
        else:
            import transformers

            processor = transformers.AutoImageProcessor.from_pretrained(self.name)
            mean, std = processor.image_mean, processor.image_std
        return transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])

    def batches(self, part: str) -> Iterator[Tensor]:
        steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), self._as_tensor()])
        paths = self.paths(part)
        for start in range(0, len(paths), BATCH):
            yield torch.stack([steps(Image.open(path).convert("RGB")) for path in paths[start : start + BATCH]])

    def unlike_photos(self) -> Tensor:
        """Five crops of each of twelve images that look nothing like ImageNet's photos."""
        crops, as_tensor = transforms.Compose([transforms.Resize(448), transforms.FiveCrop(224)]), self._as_tensor()
        images = (Image.open(resources.files("skimage") / "data" / name).convert("RGB") for name in _UNLIKE_PHOTOS)
        return torch.stack([as_tensor(crop) for image in images for crop in crops(image)][: self.scored])

    @torch.no_grad()
    def save_logits(self, run: Callable[[Tensor], Tensor | np.ndarray], folder: Path, batch: int = BATCH) -> None:
        """Keeps the logits of `run` on both kinds of image, for `image_files.kl_between`."""
        kinds = {"like": torch.cat(list(self.batches("val"))), "unlike": self.unlike_photos()}
        logits = {
            kind: torch.cat([torch.as_tensor(run(x)) for x in images.split(batch)]) for kind, images in kinds.items()
        }
        torch.save(logits, folder / "logits.pt")


def open_file(path: Path, runtime: str, may_saturate: bool = True) -> Callable[[np.ndarray], np.ndarray]:
    """The file as a function, on one thread."""
    if runtime == "openvino":
        import openvino

        options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        model = openvino.Core().read_model(path)
        model.reshape([1, 3, 224, 224])
        compiled = openvino.compile_model(model, "CPU", options)
        return lambda x: np.concatenate([compiled(image[None])[0] for image in x])
    session = onnxruntime.InferenceSession(path, on_one_thread(may_saturate), providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]
