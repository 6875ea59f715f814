"""What each layer's quantization costs when all else is float."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor

from fxquant.distillation.blocks import is_own_layer
from fxquant.distillation.losses import without_offset
from fxquant.distillation.streams import FixedWeights, progress
from fxquant.graph.analysis import Segment, arguments, bind
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import Noise, map_tensors


def damage_alone(
    teacher: Captured, calls: Iterable[Call], quantized: Callable[[Op, Tensor], Tensor]
) -> dict[str, Noise]:
    """By layer path: the noise in the graph's outputs when `quantized(layer, input)` stands in for that layer alone."""
    found, step, output = ops(teacher), FixedWeights(), teacher.graph.output_node().name
    noises: dict[str, Noise] = defaultdict(Noise)
    for call in calls:
        expected, values = call.on(step.running(teacher)), bind(teacher, call.copy())
        for index, op in enumerate(progress(found, "measuring layers")):
            result = quantized(op, arguments(teacher, op.node, values)[0][0]) if is_own_layer(op) else None
            values = Segment([op.node]).run(teacher, values, step=step)
            if result is not None:
                rest = Segment(later.node for later in found[index + 1 :])
                actual = rest.run(teacher, copy.deepcopy(values) | {op.node.name: result}, step=step)[output]
                noises[op.path].add(*map_tensors(without_offset, (expected, actual)))
    return noises
