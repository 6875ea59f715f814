"""The JSON config."""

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

LARGEST_FILE = 16 << 20
_GLOBAL_KEYS = ("version", "batch_num", "group_size", "data_dump", "distill_group")
_DATA, _WEIGHT = "distill_data_config", "distill_weight_config"
_REPEATED = object()  # refused after parsing, when the layer that holds it is known


@dataclass(frozen=True)
class LayerConfig:
    channel_wise: bool
    is_enabled: bool
    activation_bits: int
    clips: tuple[float, float] | None
    fixed_min: bool | None
    weight_bits: int
    weight_algorithm: str

    def __post_init__(self) -> None:
        if self.clips and not -math.inf < self.clips[0] < 0 < self.clips[1] < math.inf:
            raise ConfigError(f"clip_min must be below 0 and clip_max above, not {self.clips[0]} and {self.clips[1]}")

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"algo": "ulq_quantize"}
        data |= {"clip_max": self.clips[1], "clip_min": self.clips[0]} if self.clips else {}
        data |= {} if self.fixed_min is None else {"fixed_min": self.fixed_min}
        weight = {
            "algo": self.weight_algorithm,
            "channel_wise": self.channel_wise,
            "dst_type": f"INT{self.weight_bits}",
        }
        return {
            "quant_enable": self.is_enabled,
            _DATA: data | {"dst_type": f"INT{self.activation_bits}"},
            _WEIGHT: weight,
        }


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
        if clash := self.layers.keys() & set(_GLOBAL_KEYS):
            raise ConfigError(f"the layer `{clash.pop()}` has the name of a key of the config; rename it")

    def to_json(self) -> str:
        values = (1, self.batch_num, self.group_size, self.data_dump, self.groups)
        layers = {name: layer.to_json() for name, layer in self.layers.items()}
        return json.dumps(dict(zip(_GLOBAL_KEYS, values, strict=True)) | layers, indent=4) + "\n"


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
        raise ConfigError(f"it is larger than {LARGEST_FILE >> 20} MiB, so it is no config")
    return content


def read_json(path: Path, layer_types: Mapping[str, str], members: Collection[str]) -> Config:
    """`layer_types` says of each quantizable layer whether it is a `"Conv2d"`. Groups may hold `members`."""
    with within(path):
        content = read_small(path)
        try:
            fields = json.loads(content, object_pairs_hook=_mark_repeats)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"not valid JSON: {error}") from None
        _check_keys(fields, (*_GLOBAL_KEYS, *layer_types), "is neither a setting nor a quantizable layer")
        if missing := [key for key in _GLOBAL_KEYS if key not in fields]:
            raise ConfigError(f"the key `{missing[0]}` is missing")
        if _whole(fields, "version") != 1:
            raise ConfigError(f"version must be 1, not {fields['version']}")
        require("distill_group", fields["distill_group"], list, "a list of lists of names")
        for group in fields["distill_group"]:
            require("each entry of distill_group", group, list, "a list of names")
            for name in group:
                require("each name in distill_group", name, str, "a string")
                require_known(name, members, f"distill_group: `{name}` is no conv, Linear, norm or activation")
        layers = {name: _layer(name, fields[name], kind) for name, kind in layer_types.items() if name in fields}
        numbers = (_whole(fields, "batch_num"), _whole(fields, "group_size"))
        return Config(layers, fields["distill_group"], *numbers, _flag(fields, "data_dump", False))


def _mark_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = Counter(key for key, _ in pairs)
    return {key: _REPEATED if counts[key] > 1 else value for key, value in pairs}


def _check_keys(fields: Any, known: Collection[str], complaint: str = "is unknown") -> None:
    require("it", fields, dict, "an object in braces")
    for key, value in fields.items():
        require_known(key, known, f"the key `{key}` {complaint}")
        if value is _REPEATED:
            raise ConfigError(f"the key `{key}` appears twice")


def _whole(fields: dict[str, Any], key: str) -> int:
    value = int(fields[key]) if isinstance(fields[key], float) and fields[key].is_integer() else fields[key]
    require(key, value, int, "a whole number")
    return int(value)


def _flag(fields: dict[str, Any], key: str, default: Any) -> Any:
    if key in fields:
        require(key, fields[key], bool, "true or false")
    return fields.get(key, default)


def _choice(fields: dict[str, Any], key: str, *choices: str) -> str:
    """The first is the default. Case does not matter."""
    require(key, text := fields.get(key, choices[0]), str, "a string")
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
            _check_keys(weight := fields.get(_WEIGHT, {}), ("algo", "channel_wise", "dst_type"))
            channel_wise, weight_bits = _flag(weight, "channel_wise", kind == "Conv2d"), _bits(weight)
            algorithm = _choice(weight, "algo", "arq_distill", "ulq_distill")
        with within(_DATA):
            _check_keys(data := fields.get(_DATA, {}), ("algo", "clip_max", "clip_min", "fixed_min", "dst_type"))
            _choice(data, "algo", "ulq_quantize")
            given = [key for key in ("clip_min", "clip_max") if key in data]
            for key in given:
                require(key, data[key], (int, float), "a number")
            if len(given) == 1:
                raise ConfigError(f"clip_min and clip_max go together, but only {given[0]} is there")
            clips = (float(data["clip_min"]), float(data["clip_max"])) if given else None
            fixed_min = _flag(data, "fixed_min", None)
            return LayerConfig(channel_wise, is_enabled, _bits(data), clips, fixed_min, weight_bits, algorithm)
