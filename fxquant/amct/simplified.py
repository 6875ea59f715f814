"""Reads AMCT's simplified .cfg, which is in protobuf's text format."""

import io
import json
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from fxquant.amct.arguments import require_known
from fxquant.amct.config import Config, LayerConfig, read_small, within
from fxquant.amct.groups import Outline
from fxquant.errors import ConfigError

_INT4 = 0
_INT8 = 1
_QUANT_CONFIGS = {"distill_data_quant_config": "Data", "distill_weight_quant_config": "Weights"}
# This is AMCT's schema: the type of each field of each message. A type in a list is repeated. The text format needs no
# field numbers.
_MESSAGES: dict[str, dict[str, Any]] = {
    "AMCTDistillConfig": {
        "batch_num": "uint32",
        "group_size": "uint32",
        "data_dump": "bool",
        "distill_group": ["DistillGroup"],
        "distill_override_layers": ["DistillOverrideLayer"],
        "distill_override_layer_types": ["DistillOverrideLayerType"],
        "quant_skip_layers": ["string"],
        "quant_skip_layer_types": ["string"],
        **_QUANT_CONFIGS,
    },
    "DistillGroup": {"start_layer_name": "string", "end_layer_name": "string"},
    "DistillOverrideLayer": {"layer_name": "string", **_QUANT_CONFIGS},
    "DistillOverrideLayerType": {"layer_type": "string", **_QUANT_CONFIGS},
    "Data": {"ulq_quantize": "ActULQquantize"},
    "ActULQquantize": {"clip_max_min": "ClipMaxMin", "fixed_min": "bool", "dst_type": "DataType"},
    "ClipMaxMin": {"clip_max": "double", "clip_min": "double"},
    "Weights": {"arq_distill": "WeightAlgorithm", "ulq_distill": "WeightAlgorithm"},
    "WeightAlgorithm": {"dst_type": "DataType", "channel_wise": "bool"},
}


def _empty_message() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="distill_config")
    data_type = file.enum_type.add(name="DataType", options={"allow_alias": True})
    for spelling in ("INT", "int", "Int"):
        data_type.value.add(name=f"{spelling}8", number=_INT8)  # An enum's first value is its default.
        data_type.value.add(name=f"{spelling}4", number=_INT4)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (key, declared) in enumerate(fields.items(), 1):
            message.field.append(_field(key, number, declared))
        if name == "Weights":  # A layer has one of the two algorithms, and never both.
            message.oneof_decl.add(name="algorithm")
            for field in message.field:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("AMCTDistillConfig"))()


def _field(name: str, number: int, declared: str | list[str]) -> descriptor_pb2.FieldDescriptorProto:
    field = descriptor_pb2.FieldDescriptorProto(name=name, number=number)
    if isinstance(declared, list):
        field.label = field.LABEL_REPEATED
        (kind,) = declared
    else:
        field.label = field.LABEL_OPTIONAL
        kind = declared
    if kind.islower():  # protobuf's own types are in lower case.
        field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = f".{kind}"
    return field


def _parse(path: Path) -> Any:
    content = read_small(path)
    encoding = json.detect_encoding(content)
    if not encoding.startswith("utf-8"):
        raise ConfigError(f"the file is encoded as {encoding.upper()}; save it as UTF-8")
    # A comment may hold any bytes, so bad ones are refused only after parsing, when the comments are gone.
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "replace").read()
    try:
        root = text_format.Parse(text, _empty_message())
    except text_format.ParseError as error:
        error.args = (f"{path}:{error}",)
        raise
    if "\N{REPLACEMENT CHARACTER}" in text_format.MessageToString(root, as_utf8=True):
        raise ConfigError("a name in the file is not valid UTF-8; save the file as UTF-8")
    return root


def read_simplified(path: Path | None, outline: Outline) -> Config:
    """The full config that the file implies for this model. Without a path, it is the default config."""
    with within(path or "the default config"):
        root = _parse(path) if path else _empty_message()
        layers = _layers(root, outline)
        batch_num = root.batch_num if root.HasField("batch_num") else 1
        group_size = root.group_size if root.HasField("group_size") else 1
        with within("distill_group"):
            spans = [(span.start_layer_name, span.end_layer_name) for span in root.distill_group]
            groups = outline.groups(group_size, spans)
        if not groups:
            raise ConfigError("no group was found: each layer is followed by a BatchNorm that runs more than once")
        return Config(layers, groups, batch_num, group_size, root.data_dump)


def _layers(root: Any, outline: Outline) -> dict[str, LayerConfig]:
    names = list(outline.layers)
    types = sorted({outline.type_of(name) for name in names})
    _check_names("quant_skip_layers", sorted(set(root.quant_skip_layers)), names)
    _check_names("quant_skip_layer_types", sorted(set(root.quant_skip_layer_types)), types)
    _check_names("distill_override_layers", [entry.layer_name for entry in root.distill_override_layers], names)
    _check_names(
        "distill_override_layer_types", [entry.layer_type for entry in root.distill_override_layer_types], types
    )
    by_name = {entry.layer_name: entry for entry in root.distill_override_layers}
    by_type = {entry.layer_type: entry for entry in root.distill_override_layer_types}
    layers = {}
    for name in names:
        kind = outline.type_of(name)
        is_skipped = name in root.quant_skip_layers or kind in root.quant_skip_layer_types
        # An override by name wins over one by type, and that wins over the file's general settings.
        entry = by_name.get(name, by_type.get(kind, root))
        with within(name):
            layers[name] = _layer(entry, kind, is_skipped)
    return layers


def _check_names(key: str, given: list[str], known: list[str]) -> None:
    for name in given:
        require_known(name, known, f"{key}: {name!r} matches no quantizable layer of this model")
        if given.count(name) > 1:
            raise ConfigError(f"{key}: {name!r} is overridden twice")


def _layer(entry: Any, kind: str, is_skipped: bool) -> LayerConfig:
    data = entry.distill_data_quant_config.ulq_quantize
    algorithm = entry.distill_weight_quant_config.WhichOneof("algorithm") or "arq_distill"
    weights = getattr(entry.distill_weight_quant_config, algorithm)
    return LayerConfig(
        channel_wise=weights.channel_wise if weights.HasField("channel_wise") else kind == "Conv2d",
        is_enabled=not is_skipped,
        activation_bits=8 if data.dst_type == _INT8 else 4,
        clips=(data.clip_max_min.clip_min, data.clip_max_min.clip_max) if data.HasField("clip_max_min") else None,
        fixed_min=data.fixed_min if data.HasField("fixed_min") else None,
        weight_bits=8 if weights.dst_type == _INT8 else 4,
        weight_algorithm=algorithm,
    )
