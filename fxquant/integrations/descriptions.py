"""What the models of timm, transformers and Ultralytics say of their own classes and preprocessing."""

from collections.abc import Mapping
from typing import Any

from fxquant.graph.preprocessing import Preprocessing
from fxquant.integrations.ultralytics import models as ultralytics


def own_labels(model: Any) -> list[str] | None:
    if ultralytics.task_of(model):
        return ultralytics.class_names(model)
    by_index = getattr(getattr(model, "config", None), "id2label", None)
    if isinstance(by_index, Mapping) and set(by_index) == set(range(len(by_index))):
        names = [str(by_index[index]) for index in range(len(by_index))]
        are_placeholders = all(name == f"LABEL_{index}" for index, name in enumerate(names))
        return None if are_placeholders else names
    listed = _timm_config(model).get("label_names")
    return [str(name) for name in listed] if isinstance(listed, (list, tuple)) else None


def own_preprocessing(model: Any) -> Preprocessing | None:
    if ultralytics.task_of(model):
        return ultralytics.preprocessing_of(model)
    config = _timm_config(model)
    return Preprocessing(config["mean"], config["std"]) if {"mean", "std"} <= config.keys() else None


def _timm_config(model: Any) -> Mapping[str, Any]:
    config = getattr(model, "pretrained_cfg", None)
    return config if isinstance(config, Mapping) else {}
