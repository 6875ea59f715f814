"""Reads and writes AMCT's JSON config."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxquant.amct.arguments import ArgumentTypeError, require, require_known
from fxquant.errors import ConfigError

# No config comes near this size. The limit keeps a wrong path, such as that of a model, from filling the memory.
LARGEST_FILE = 16 << 20
_VERSION = 1
_GLOBAL_KEYS = ("version", "batch_num", "group_size", "data_dump", "distill_group")
_DATA = "distill_data_config"
_WEIGHT = "distill_weight_config"
# This marks a key that appears twice. It is refused after parsing, when the layer that holds it is known.
_REPEATED = object()


@dataclass(frozen=True)
class LayerConfig:
    channel_wise: bool
    is_enabled: bool
    activation_bits: int
    clips: tuple[float, float] | None
    """`clip_min` and `clip_max` of the layer's input, if the config sets them."""
    fixed_min: bool | None
    weight_bits: int
    weight_algorithm: str

    def __post_init__(self) -> None:
        if self.clips and not -math.inf < self.clips[0] < 0 < self.clips[1] < math.inf:
            raise ConfigError(f"clip_min must be below 0 and clip_max above, not {self.clips[0]} and {self.clips[1]}")

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"algo": "ulq_quantize"}
        if self.clips:
            data |= {"clip_max": self.clips[1], "clip_min": self.clips[0]}
        if self.fixed_min is not None:
            data["fixed_min"] = self.fixed_min
        data["dst_type"] = f"INT{self.activation_bits}"
        weight = {
            "algo": self.weight_algorithm,
            "channel_wise": self.channel_wise,
            "dst_type": f"INT{self.weight_bits}",
        }
        return {"quant_enable": self.is_enabled, _DATA: data, _WEIGHT: weight}


@dataclass(frozen=True)
class Config:
    layers: dict[str, LayerConfig]
    groups: list[list[str]]
    batch_num: int
    group_size: int
    data_dump: bool

    def __post_init__(self) -> None:
        for key in ("batch_num", "group_size"):
            if getattr(self, key) < 1:
                raise ConfigError(f"{key} must be above 0, not {getattr(self, key)}")
        if not any(layer.is_enabled for layer in self.layers.values()):
            raise ConfigError("no layer has quant_enable true, so there is nothing to quantize")
        clash = self.layers.keys() & set(_GLOBAL_KEYS)
        if clash:
            raise ConfigError(f"the layer `{clash.pop()}` has the name of a key of the config; rename it")

    def to_json(self) -> str:
        settings = {
            "version": _VERSION,
            "batch_num": self.batch_num,
            "group_size": self.group_size,
            "data_dump": self.data_dump,
            "distill_group": self.groups,
        }
        layers = {name: layer.to_json() for name, layer in self.layers.items()}
        return json.dumps(settings | layers, indent=4) + "\n"


@contextmanager
def within(place: object) -> Iterator[None]:
    """Say in which file, or under which key, an error arose."""
    try:
        yield
    except (ConfigError, ArgumentTypeError) as error:
        raise type(error)(f"{place}: {error}") from None


def read_small(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise ConfigError(f"the file is larger than {LARGEST_FILE >> 20} MiB, which is too large for a config")
    return content


def read_json(path: Path, layer_types: Mapping[str, str], members: Collection[str]) -> Config:
    """`layer_types` has `"Conv2d"` or `"Linear"` for each quantizable layer. A group may hold only `members`."""
    with within(path):
        content = read_small(path)
        try:
            fields = json.loads(content, object_pairs_hook=_mark_repeats)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"not valid JSON: {error}") from None
        _check_keys(fields, (*_GLOBAL_KEYS, *layer_types), "is neither a setting nor a quantizable layer")
        for key in _GLOBAL_KEYS:
            if key not in fields:
                raise ConfigError(f"the key `{key}` is missing")
        if _whole(fields, "version") != _VERSION:
            raise ConfigError(f"version must be {_VERSION}, not {fields['version']}")
        _check_groups(fields["distill_group"], members)
        return Config(
            layers={name: _layer(name, fields[name], kind) for name, kind in layer_types.items() if name in fields},
            groups=fields["distill_group"],
            batch_num=_whole(fields, "batch_num"),
            group_size=_whole(fields, "group_size"),
            data_dump=_flag(fields, "data_dump", False),
        )


def _check_groups(groups: Any, members: Collection[str]) -> None:
    require("distill_group", groups, list, "a list of lists of names")
    for group in groups:
        require("each entry of distill_group", group, list, "a list of names")
        for name in group:
            require("each name in distill_group", name, str, "a string")
            require_known(name, members, f"distill_group: `{name}` is not a conv, Linear, norm or activation")


def _mark_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = Counter(key for key, _ in pairs)
    return {key: _REPEATED if counts[key] > 1 else value for key, value in pairs}


def _check_keys(fields: Any, known: Collection[str], complaint: str = "is unknown") -> None:
    require("the value", fields, dict, "an object in braces")
    for key, value in fields.items():
        require_known(key, known, f"the key `{key}` {complaint}")
        if value is _REPEATED:
            raise ConfigError(f"the key `{key}` appears twice")


def _whole(fields: dict[str, Any], key: str) -> int:
    value = fields[key]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    require(key, value, int, "a whole number")
    return int(value)


def _flag(fields: dict[str, Any], key: str, default: Any) -> Any:
    if key in fields:
        require(key, fields[key], bool, "true or false")
    return fields.get(key, default)


def _choice(fields: dict[str, Any], key: str, *choices: str) -> str:
    """The choice that the field names, in any case. The first choice is the default."""
    text = fields.get(key, choices[0])
    require(key, text, str, "a string")
    for choice in choices:
        if choice.lower() == text.strip().lower():
            return choice
    raise ConfigError(f"{key} must be one of {list(choices)}, not {text!r}")


def _bits(fields: dict[str, Any]) -> int:
    return int(_choice(fields, "dst_type", "INT8", "INT4").removeprefix("INT"))


def _layer(name: str, fields: Any, kind: str) -> LayerConfig:
    with within(name):
        _check_keys(fields, ("quant_enable", _DATA, _WEIGHT))
        is_enabled = _flag(fields, "quant_enable", True)
        with within(_WEIGHT):
            weight = fields.get(_WEIGHT, {})
            _check_keys(weight, ("algo", "channel_wise", "dst_type"))
            channel_wise = _flag(weight, "channel_wise", kind == "Conv2d")
            weight_bits = _bits(weight)
            algorithm = _choice(weight, "algo", "arq_distill", "ulq_distill")
        with within(_DATA):
            data = fields.get(_DATA, {})
            _check_keys(data, ("algo", "clip_max", "clip_min", "fixed_min", "dst_type"))
            _choice(data, "algo", "ulq_quantize")
            return LayerConfig(
                is_enabled=is_enabled,
                clips=_clips(data),
                fixed_min=_flag(data, "fixed_min", None),
                activation_bits=_bits(data),
                channel_wise=channel_wise,
                weight_bits=weight_bits,
                weight_algorithm=algorithm,
            )


def _clips(data: dict[str, Any]) -> tuple[float, float] | None:
    given = [key for key in ("clip_min", "clip_max") if key in data]
    if not given:
        return None
    for key in given:
        require(key, data[key], (int, float), "a number")
    if len(given) == 1:
        raise ConfigError(f"clip_min and clip_max go together, but only {given[0]} is given")
    return float(data["clip_min"]), float(data["clip_max"])
