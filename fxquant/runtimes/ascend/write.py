"""The one file of an Ascend student is plain Q/DQ. `amct.save_distill_model` writes the graph for Huawei's compiler."""

from fxquant.runtimes.onnxruntime.write import ForAnAccelerator


class Ascend(ForAnAccelerator):
    name = "Ascend"


RUNTIME = Ascend()
