"""Gives 8 bits to the few layers of a language model that lose the most in groups of 4 bits or fewer."""

from fxquant.accuracy.blame import noise_by_layer
from fxquant.accuracy.repair.widening import model_layers
from fxquant.distillation.calibration import round_to_nearest
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.neighbors import by_input
from fxquant.graph.ops import Op
from fxquant.running.batches import Batches
from fxquant.running.portions import Portion, part_of

_MOST_BITS = 4  # With more bits, a student is good as it is.
_WIDE_BITS = 8  # Kernels take 4 bits or 8, and nothing between.
# The codes may grow by this share. That removes about a third of the noise, and slows a token by a tenth.
_GROWTH = 1 / 6
_MEASURED = Portion(positions=1000, samples=8, sequences=4)


def widen_sensitive_layers(student: Captured, data: Batches) -> None:
    """Edits `student`. A layer whose precision the user chose stays as it is."""
    layers = [op for op in model_layers(student) if _may_be_widened(op)]
    repaired = {name for name, _, _ in info_of(student).repairs}
    if not layers or repaired:
        return
    spare_bits = _GROWTH * sum(op.module.weight.numel() * op.module.precision.weights.bits for op in layers)
    # Layers that read one tensor keep one width, so that a file can still join them into one product.
    sets = [each for each in by_input(layers).values() if _added_bits(each) <= spare_bits]
    if not sets:
        return
    measured = part_of(data.for_ranges(student), student, _MEASURED)
    noises = noise_by_layer(student, layers, lambda op: op.module.weights(), measured)
    total = sum(noises.values())
    sets.sort(key=lambda each: sum(noises[op.name] for op in each) / _added_bits(each), reverse=True)
    widened: set[str] = set()
    for each in sets:
        if _added_bits(each) <= spare_bits and any(noises[op.name] > 0 for op in each):
            spare_bits -= _added_bits(each)
            widened.update(op.name for op in each)
    for name, layer in {op.name: op.module for op in layers if op.name in widened}.items():
        layer.precision = layer.precision.at_least(_WIDE_BITS)
        round_to_nearest(layer)
        reason = f"rounding its weights caused {noises[name] / total:.1%} of the noise"
        info_of(student).repairs = [*info_of(student).repairs, (name, str(layer.precision), reason)]


def _may_be_widened(op: Op) -> bool:
    layer = op.module
    is_narrow = layer.precision.is_weight_only_in_groups and layer.precision.weights.bits <= _MOST_BITS
    return is_narrow and layer.weight_quantizer.enabled and not layer.is_chosen


def _added_bits(layers: list[Op]) -> int:
    return sum(op.module.weight.numel() * (_WIDE_BITS - op.module.precision.weights.bits) for op in layers)
