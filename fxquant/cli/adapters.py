"""A folder of PEFT's, which holds an adapter and names the model that it adapts."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch

from fxquant.errors import ModelError
from fxquant.integrations.peft.merging import with_adapters_merged

CONFIG = "adapter_config.json"
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_HEADS = (".classifier.weight", ".classifier.out_proj.weight", ".score.weight")


def base_of(config_file: Path) -> str:
    """The folder or the name on the hub of the model that the adapter was trained on."""
    base = json.loads(config_file.read_bytes()).get("base_model_name_or_path")
    if not base:
        raise ModelError(f"its {CONFIG} names no base model; put a folder or a name in `base_model_name_or_path`")
    for folder in (Path(base), config_file.parent / base):
        if folder.is_dir():
            return str(folder)
    if base.startswith((".", "/")):
        raise ModelError(f"its base model `{base}` is no folder here; mend `base_model_name_or_path` in its {CONFIG}")
    return str(base)


def merged_model(source: str, config_file: Path, tokens: int) -> Any:
    """The base model in float32, with the adapter in its weights. Training may have added up to so many `tokens`."""
    if importlib.util.find_spec("peft") is None:
        raise ModelError("it is an adapter, and peft is not installed; install fxquant with its `peft` extra")
    import peft
    import transformers

    base = base_of(config_file)
    settings = json.loads(config_file.read_bytes())
    weights = peft.load_peft_weights(source, device="cpu")
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    if labels := _labels_of_head(weights):
        config.num_labels = labels  # A config keeps its names for the labels, if it has as many.
    model_class = getattr(transformers, _class_name(settings, config), transformers.AutoModel)
    model = model_class.from_pretrained(base, config=config, revision=settings.get("revision"), dtype=torch.float32)
    if tokens and tokens > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(tokens)
    return with_adapters_merged(peft.PeftModel.from_pretrained(model, source).eval())


def _class_name(settings: dict[str, Any], config: Any) -> str:
    trained_as = (settings.get("auto_mapping") or {}).get("base_model_class")
    by_task = _CLASSES.get(settings.get("task_type") or "")
    return by_task or trained_as or (config.architectures or ["AutoModel"])[0]


def _labels_of_head(weights: dict[str, torch.Tensor]) -> int | None:
    """A classifier's head is saved with the adapter, and only its shape tells the number of labels."""
    return next((len(x) for name, x in weights.items() if name.endswith(_HEADS)), None)
