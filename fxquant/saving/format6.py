"""Up to format 6, a layer kept no snapshot of its BatchNorm, and a recurrent layer's flag was a bool."""

from fxquant.graph.module import Captured
from fxquant.nn import QuantLayer, QuantRecurrent


def upgrade(student: Captured) -> None:
    for module in student.modules():
        if isinstance(module, QuantLayer):
            module.note_norm()
        elif isinstance(module, QuantRecurrent):
            module.rounds_inputs = module.rounds_inputs.float()
