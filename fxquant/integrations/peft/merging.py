"""Merges adapters into their layers, since a quantized layer beside a float adapter would be large and slow."""

import sys
from collections import Counter
from typing import Any

from torch import nn

from fxquant.errors import ModelError, summary
from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.copying import clone
from fxquant.graph.state import unwrap
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import tensors_in, without_caches
from fxquant.internals.torch import child_dict, is_scripted, parameter_dict

_TOLERANCE = 1e-3  # A merged layer adds in another order, and a deep model makes that difference grow.
_WAY_OUT = "fxquant takes adapters that `merge_and_unload` can add to the weights, such as LoRA, DoRA and IA3"


def has_adapters(model: nn.Module) -> bool:
    if "peft" not in sys.modules:
        return False
    return any(_is_peft_model(module) or _is_adapted(module) for module in model.modules())


def _is_peft_model(module: nn.Module) -> bool:
    from peft import PeftMixedModel, PeftModel

    return isinstance(module, (PeftModel, PeftMixedModel))


def _is_adapted(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper))


def with_adapters_merged(model: nn.Module) -> nn.Module:
    """The plain model that computes what `model` does with its active adapters. `model` is used up, so give a copy."""
    if not has_adapters(model):
        return model
    _untie_adapted_weights(model)
    return _merged(model, "")


def _untie_adapted_weights(model: nn.Module) -> None:
    """An adapter on a head must not reach the embedding that shares the head's weights."""
    uses = Counter(x for module in model.modules() for x in module.parameters(recurse=False))
    layers: list[Any] = [module for module in model.modules() if _is_adapted(module) and hasattr(module, "base_layer")]
    is_untied = False
    for layer in layers:
        parameters = parameter_dict(layer.get_base_layer())
        for name, x in parameters.items():
            if x is not None and uses[x] > 1:
                parameters[name] = nn.Parameter(x.detach().clone())
                is_untied = True
    if is_untied:
        for config in (vars(module).get("config") for module in model.modules()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False  # type: ignore[union-attr]


def _merged(module: Any, path: str) -> nn.Module:
    if _is_peft_model(module):
        return _merged(_inside(module), path).requires_grad_()
    if _is_adapted(module):
        try:
            plain = _merged_layer(module)
        except Exception as error:
            raise ModelError(f"the adapter of `{path}` cannot be merged: {summary(error)}. {_WAY_OUT}") from error
        return _merged(plain, path)
    if not is_scripted(module):
        children = child_dict(module)
        for name, child in children.items():
            if child is not None:
                children[name] = _merged(child, f"{path}.{name}".lstrip("."))
    if vars(module).pop("peft_config", None):  # PEFT has frozen this model, and merged weights should train.
        vars(module).pop("_hf_peft_config_loaded", None)
        module.requires_grad_()
    return module


def _inside(model: Any) -> nn.Module:
    """The model that a `PeftModel` was made from, with its layers still adapted."""
    for name in model.active_adapters:
        config = model.peft_config[name]
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise ModelError(
                f"a {config.peft_type.value} adapter cannot be merged, since it adds tokens and changes no weight. "
                f"{_WAY_OUT}"
            )
    return model.base_model.model


def _merged_layer(layer: Any) -> nn.Module:
    is_active = not layer.disable_adapters
    is_merged = bool(getattr(layer, "merged_adapters", None))
    if is_merged and not is_active:
        layer.unmerge()
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(is_active and not is_merged, True, None)
    if is_active and not is_merged:
        layer.merge(safe_merge=True)
    return layer.get_base_layer()


def require_same_after_merging(model: nn.Module, example: Call, merged_result: Any) -> None:
    """Some kinds of adapter also do work outside their layers, which merging would silently drop."""
    if not has_adapters(model):
        return
    result = example.dry_run(set_mode(clone(unwrap(model)), False))
    expected, actual = (tensors_in(without_caches(each)) for each in (result, merged_result))
    if problem := difference(expected, actual, _TOLERANCE):
        raise ModelError(f"with its adapters merged, the model gives {problem}. {_WAY_OUT}")
