"""Keeps LiteRT's built-in kernels from overwriting a tensor that is still needed.

Their memory planner lets a reshape share its input's memory, and lets some operators write into their input. It counts
the readers of that input and of the first tensor in that memory, but not those of the tensors in between.
"""

import math
from collections import Counter

from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.flatbuffer import File

_MAY_OVERWRITE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX")


def copy_what_would_be_overwritten(file: File) -> None:
    """Give each operator that would write into a tensor with other readers a copy of that tensor."""
    operators, file.operators = file.operators, []
    makers = {operator.output: operator for operator in operators}
    readers = Counter(index for operator in operators for index in operator.inputs)

    def is_made_by(index: int, names: tuple[str, ...]) -> bool:
        return index in makers and makers[index].builtin.name in names

    def hides_other_readers(index: int) -> bool:
        while readers[index] == 1 and is_made_by(index, ("RESHAPE",)):
            index = makers[index].inputs[0]
            if readers[index] > 1:
                return is_made_by(index, ("RESHAPE", *_MAY_OVERWRITE))
        return False

    for operator in operators:
        result = file.tensors[operator.output]
        for place, index in enumerate(operator.inputs):
            given = file.tensors[index]
            has_room = math.prod(given.shape) == math.prod(result.shape)
            if operator.builtin.name in _MAY_OVERWRITE and has_room and hides_other_readers(index):
                file.scope = given.name.rpartition(":")[0]
                whole = [index, file.stored([0] * len(given.shape)), file.stored(given.shape)]
                operator.inputs[place] = file.apply(builtin.SLICE, whole, given.shape, given.grid)
        file.operators.append(operator)
