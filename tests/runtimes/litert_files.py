"""What the tests of LiteRT and of TFLite Micro share."""

import pytest

import fxquant as fq
from fxquant.graph.trees import tensors_in
from fxquant.runtimes.catalog import built_in

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items()}
TYPES = {code: name for name, code in vars(schema.TensorType).items()}


def student_of(model, x, *options, **more):
    return fq.quantize(model.eval(), x[:2], x, *options, **{"target": "litert", "min_snr_db": None} | more)


def contents(path):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    names = [OPERATORS[model.operatorCodes[each.opcodeIndex].builtinCode] for each in model.subgraphs[0].operators]
    return model, names


def types_in(path):
    return {TYPES[tensor.type] for tensor in contents(path)[0].subgraphs[0].tensors}


def versions_in(path):
    found = {}
    for code in contents(path)[0].operatorCodes:
        found.setdefault(OPERATORS[code.builtinCode], set()).add(code.version)
    return found


def assert_near(expected, actual, decibels):
    for want, got in zip(tensors_in(expected), actual, strict=True):
        assert want.shape == got.shape and (want - got).norm() <= want.norm() * 10 ** (-decibels / 20)


def outputs_of(path, *inputs, runtime="litert"):
    return built_in(runtime).load(path)(list(inputs))
