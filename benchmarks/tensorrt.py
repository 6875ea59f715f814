"""The `"tensorrt"` target beside `quantize_static` with symmetric int8 activations, all run by ONNX Runtime."""

from functools import partial
from pathlib import Path

import onnx
from onnxruntime import quantization
from tabulate import tabulate

import fxquant as fq
from benchmarks.device_runs import Trial, parser_of
from benchmarks.rivals import Reader, write_float
from fxquant.runtimes.onnxruntime.check import load_as_written
from fxquant.runtimes.tensorrt.check import violations
from fxquant.runtimes.tensorrt.trials import load_with_float16_rounding


def _with_quantize_static(trial: Trial, kinds: list[str] | None, path: Path) -> None:
    """With `kinds`, in the form that TensorRT prefers: only the inputs of those ops are quantized."""
    source = trial.file("float.onnx", partial(write_float, trial.teacher, trial.data[0]))
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    extras = {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": kinds or []}
    options = {"per_channel": True, "activation_type": quantization.QuantType.QInt8, "op_types_to_quantize": kinds}
    quantization.quantize_static(onnx.load(path), path, Reader(trial.data), extra_options=extras, **options)


def _in_float16(trial: Trial, path: Path) -> None:
    fq.export_onnx(trial.student("tensorrt"), trial.example, path, free_batch=False, float16=True)


def rows_of(trial: Trial, precisions: list[str]) -> list[list[str]]:
    paths = {
        "quantize_static": trial.file("symmetric.onnx", partial(_with_quantize_static, trial, None)),
        "quantize_static, layers' inputs only": trial.file(
            "symmetric-inputs.onnx", partial(_with_quantize_static, trial, ["Conv", "Gemm"])
        ),
        **{f"fxquant, {each}": trial.onnx_file("tensorrt", each) for each in precisions},
    }
    paths["fxquant, w8a8, float16"] = trial.file("tensorrt-float16.onnx", partial(_in_float16, trial))
    rows = []
    for name, path in paths.items():
        # Without the optimizer, since its integer kernels would saturate on the rival's weights.
        run = load_with_float16_rounding(path) if "float16" in name else load_as_written(path)
        kl = trial.kl(lambda photo, run=run: run([photo])[0])
        rows.append([trial.name, name, f"{kl:.4f}", str(len(violations(path)))])
    return rows


def main() -> None:
    parser = parser_of(__doc__, scored=100)
    parser.add_argument("--precisions", nargs="+", default=["w8a8", "fp8_e4m3"])
    options = parser.parse_args()
    rows = [row for name in options.models for row in rows_of(Trial(name, options), options.precisions)]
    print(tabulate(rows, ["Model", "Flow", "KL", "Rules broken"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
