"""The writers that pick from a tensor by indices: embeddings, indexing, and functions as lookup tables."""

from dataclasses import replace

import torch
from torch import Tensor

from fxquant.export.embeddings import IntegerEmbedding, TiedIntegerEmbedding
from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.integers import as_plain
from fxquant.runtimes.litert.layout import Value, joined, stored_value
from fxquant.runtimes.litert.step import Step, Writer
from fxquant.runtimes.litert.table import EMBEDDINGS, TABULATED
from fxquant.runtimes.litert.tensors import FLOAT, INT32, Grid

_INT8_SPAN = 127
"""The codes of an embedding's rows lie within this of zero."""
_WHOLE_STEPS = Grid(1.0, 0)


def gathered(x: Value, axis: int, indices: Value) -> Value:
    """The axes of `indices` take the place of `axis`. The other axes stay where they lie in the file."""
    if indices.grid.dtype not in ("int32", "int64"):
        indices = as_plain(indices, INT32)
    place, added = x.order.index(axis), len(indices.shape) - 1
    others = [other + added if other > axis else other for other in x.order if other != axis]
    order = (*others[:place], *(axis + each for each in indices.order), *others[place:])
    result = replace(x, shape=(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), order=order)
    index = x.file.apply(builtin.GATHER, [x.read(), indices.read()], result.sizes(), x.grid, axis=place)
    return replace(result, index=index)


def _embedding(step: Step) -> Value:
    """Rounding commutes with picking rows, so the file can hold the rows on the grid of the result."""
    module, grid = step.op.module, step.grid_in_student
    if grid.dtype == "int16" and isinstance(module, IntegerEmbedding):
        return _scaled_rows(step, module)
    rows = module(torch.arange(len(module.weight)))
    return gathered(stored_value(step.file, rows, grid), 0, step.x).requantized(step.grid)


def _scaled_rows(step: Step, embedding: IntegerEmbedding) -> Value:
    """Rows of int16 would double the file, so the int8 codes are looked up, and then multiplied by their scales."""
    scales = embedding.weight_scale
    if embedding.byte_scales is not None:
        scales = embedding.byte_scales[scales.long()]
    codes_grid = scales_grid = step.grid
    if step.grid != FLOAT:
        codes_grid = Grid(1 / (step.grid.highest // _INT8_SPAN), 0, "int16")
        scales_grid = Grid(float(scales.max()) / step.grid.highest, 0, "int16")
    codes = gathered(stored_value(step.file, embedding.weight, _WHOLE_STEPS), 0, step.x).requantized(codes_grid)
    factors = gathered(stored_value(step.file, scales, scales_grid), 0, step.x)
    return codes.through(builtin.MUL, factors.read(codes.order), grid=step.grid)


def picked(step: Step, x: Value, axis: int, indices: Tensor) -> Value:
    """As `gathered`, for indices that may count from the end."""
    size = x.shape[axis]
    if step.is_constant(indices) and not step.file.dialect.has(builtin.GATHER, x.grid):
        slices = [x.along(axis, range(index, index + 1)) for index in (indices % size).flatten().tolist()]
        return joined(slices, axis).reshaped((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    if step.is_constant(indices):
        return gathered(x, axis, stored_value(step.file, indices % size, INT32))
    return gathered(x, axis, step.value_of(indices))


def _index_select(step: Step) -> Value:
    dim, indices = step.resolve([step.op.option("dim", position=1), step.op.option("index", position=2)])
    return picked(step, step.x, dim % len(step.x.shape), indices.reshape(1) if not indices.dim() else indices)


def tabulated(step: Step) -> Value:
    """Any function of an int8 tensor is a table of 256 results."""
    x = step.x
    inputs = x.grid.values_of(torch.arange(x.grid.lowest, x.grid.highest + 1))
    table = stored_value(step.file, step.applied_to(inputs).nan_to_num(0.0), step.grid)
    codes = x.through(builtin.CAST, grid=INT32)
    places = codes.through(builtin.SUB, codes.constant(torch.tensor(x.grid.lowest)).read())
    return gathered(table, 0, places)


LOOKUPS: dict[str, Writer] = {
    **dict.fromkeys((*EMBEDDINGS, IntegerEmbedding.__name__, TiedIntegerEmbedding.__name__), _embedding),
    **dict.fromkeys(TABULATED, tabulated),
    "index_select": _index_select,
}
