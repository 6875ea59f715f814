"""The `"qnn"` target on the HTP emulator, with no fallback to the CPU, beside the same file on the CPU."""

from tabulate import tabulate

from benchmarks.device_runs import Trial, parse
from fxquant.runtimes.onnxruntime.check import load_as_written
from fxquant.runtimes.qnn.write import QNN


def row_of(trial: Trial) -> list[str]:
    path = trial.onnx_file("qnn")
    runs = (QNN().load(path), load_as_written(path))
    scores = [f"{trial.kl(lambda photo, run=run: run([photo])[0]):.4f}" for run in runs]
    return [trial.name, *scores, f"{path.stat().st_size / 1e6:.2f}"]


def main() -> None:
    options = parse(__doc__, scored=25)  # the emulator takes about a second for each
    rows = [row_of(Trial(name, options)) for name in options.models]
    print(tabulate(rows, ["Model", "KL on the HTP", "KL on the CPU", "MB"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
