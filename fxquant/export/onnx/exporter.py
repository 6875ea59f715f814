"""The route through `torch.export` and torch's ONNX exporter. It is imported on use, since onnxscript is large."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import values

from fxquant.export.job import ExportJob
from fxquant.export.messages import quiet
from fxquant.export.onnx.decompositions import OnnxDecompositions
from fxquant.export.onnx.macro_ops import SCHEMA
from fxquant.export.onnx.node_decomposition import decomposing_by_node
from fxquant.export.onnx.nodes import DOMAIN, OPSET
from fxquant.export.onnx.optimizer import optimize
from fxquant.export.onnx.sizes import SIZE_TRANSLATIONS
from fxquant.export.refusals import untranslatable
from fxquant.graph.module import Captured
from fxquant.internals.torch import reusing_onnx_registry


def _macro_op(x: Any, index: int) -> Any:
    return values.Op(values.Opset(DOMAIN, 1), SCHEMA.name, SCHEMA)(x, index=index)


_TRANSLATIONS: dict[Any, Any] = {torch.ops.fxquant.stand_in.default: _macro_op, **SIZE_TRANSLATIONS}


def exported_model(job: ExportJob, lowered: Captured, decompositions: type[OnnxDecompositions]) -> ir.Model:
    program = job.exported(lowered, decompositions)
    try:
        with quiet(), reusing_onnx_registry(), decomposing_by_node(program):
            exported = torch.onnx.export(
                program,
                input_names=job.interface.names,
                output_names=job.output_names,
                opset_version=OPSET,
                custom_translation_table=_TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
            assert exported is not None
            optimize(exported.model)
    except Exception as error:
        raise untranslatable(lowered, error) from error
    return exported.model
