"""ExecuTorch's own flow for XNNPACK: PT2E, with int8 weights that have a scale for each channel."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge_transform_and_lower
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def write_as_it_is(model: nn.Module, example: tuple[Tensor, ...], path: Path) -> None:
    program = torch.export.export(model, example)
    path.write_bytes(to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer)


@torch.no_grad()
def write_with_pt2e(model: nn.Module, samples: Sequence[tuple[Tensor, ...]], path: Path) -> None:
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    graph = torch.export.export(copy.deepcopy(model), samples[0]).module()
    observed = prepare_pt2e(graph, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    for sample in samples:
        observed(*sample)
    write_as_it_is(convert_pt2e(observed), samples[0], path)
