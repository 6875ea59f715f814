"""What each runtime runs fast and exactly, as data."""

from fxquant.errors import ConfigError
from fxquant.targets.onnxruntime import ONNXRUNTIME
from fxquant.targets.target import Target

# OpenVINO fuses any activation, per-channel product and quantizer into the conv before them, so it needs no rewrites.
OPENVINO = Target(
    "openvino",
    integer_ops=frozenset({"add", "concat", "avg_pool", "adaptive_avg_pool", "mean"}),
    pair_limit=128,
    pairs_span_positions=False,
    scales_channels_freely=True,
)
ASCEND = Target("ascend", symmetric_weights=True, layers_own_quantizers=True)
TARGETS = {target.name: target for target in (ONNXRUNTIME, OPENVINO, ASCEND)}


def as_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target.strip().lower() not in TARGETS:
        raise ConfigError(f"unknown target {target!r}: choose one of {list(TARGETS)}, or pass a Target")
    return TARGETS[target.strip().lower()]


__all__ = ["ASCEND", "ONNXRUNTIME", "OPENVINO", "TARGETS", "Target", "as_target"]
