"""Shows that a change leaves students, reports and files bit-identical, for every target and precision.

    python -m benchmarks.fingerprints record before.json     # on the old code
    python -m benchmarks.fingerprints compare before.json    # on the new code, on the same machine

Digests depend on the CPU and on the versions of the libraries, so none are kept in the repository.
"""

import argparse
import fnmatch
import hashlib
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import fxquant as fq
from benchmarks import fingerprint_models as models
from fxquant import amct

# fmt: off
PRECISIONS = (
    "w8a8", "w8a16", "w4a8", "w4a4", "w2a4", "w4g32", "w8g128", "w8a8-dynamic", "w8a8-dynamic-token",
    "w8a8-dynamic-token-asymmetric", "fp8_e4m3", "fp8_e5m2", "hif8",
)
# fmt: on
TARGETS = ("onnxruntime", "openvino", "tensorrt", "qnn", "litert", "executorch", "ascend")
WRITERS = {"litert": fq.export_litert, "executorch": fq.export_executorch}


def digest(*parts):
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            part = part.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        total.update(part if isinstance(part, bytes) else repr(part).encode())
    return total.hexdigest()[:16]


def outputs_of(model, inputs):
    with torch.no_grad():
        result = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    if isinstance(result, dict):
        result = list(result.values())
    return [y for y in (result if isinstance(result, (list, tuple)) else [result]) if isinstance(y, torch.Tensor)]


def of_student(student, inputs):
    nodes = [(node.name, node.op, [source.name for source in node.all_input_nodes]) for node in student.graph.nodes]
    # A layer's snapshot of its norm only repeats tensors of that norm.
    tensors = {name: x for name, x in student.state_dict().items() if not name.endswith("norm_snapshot")}
    state = [part for name, tensor in tensors.items() for part in (name, tensor)]
    return digest(nodes, *state, *outputs_of(student, inputs))


class Case:
    """Quantizes one model, and writes the file of its target."""

    def __init__(self, make, export_options=None, **options):
        self.make, self.export_options, self.options = make, export_options or {}, options

    def digests(self, folder, with_files):
        model, data = self.make()
        student = fq.quantize(model, data[0], data, **self.options)
        yield "student", of_student(student, data[0])
        yield from self.of_other_results(model, student, data, folder, with_files)

    def of_other_results(self, model, student, data, folder, with_files):
        if with_files:
            write = WRITERS.get(self.options.get("target"), fq.export_onnx)
            yield "file", digest(write(student, data[0], folder / "file", **self.export_options).read_bytes())


class Reported(Case):
    def of_other_results(self, model, student, data, folder, with_files):
        yield "report", digest(str(fq.report(model, student, data)))
        fq.save(student, folder / "student")
        yield "loaded", of_student(fq.load(model, data[0], folder / "student"), data[0])
        yield "distilled", of_student(fq.distill(model, student, data), data[0])
        yield from super().of_other_results(model, student, data, folder, with_files)


class TorchFiles(Case):
    """These files hold the names of fxquant's modules, so their outputs stand for them."""

    def of_other_results(self, model, student, data, folder, with_files):
        if with_files:
            scripted = torch.jit.load(fq.export_torchscript(student, data[0], folder / "file.pt"))
            yield "torchscript", digest(*outputs_of(scripted, data[0]))
            program = torch.export.load(fq.export_program(student, data[0], folder / "file.pt2")).module()
            yield "program", digest(*outputs_of(program, data[0]))


class Searched(Case):
    def digests(self, folder, with_files):
        model, data = self.make()
        yield "choice", digest(sorted(fq.choose_precisions(model, data[0], data, **self.options).items()))


class Amct(Case):
    def digests(self, folder, with_files):
        model, data = self.make()
        config = str(folder / "config.json")
        amct.create_distill_config(config, model, data[0])
        student = amct.create_distill_model(config, model, data[0])
        student = amct.distill(model, student, config, torch.utils.data.DataLoader(torch.cat(data), 8), epochs=1)
        yield "student", of_student(student, data[0])
        if with_files:
            amct.save_distill_model(student, str(folder / "amct"), data[0], str(folder / "record.txt"))
            yield from ((path.name, digest(path.read_bytes())) for path in sorted(folder.iterdir()))


def all_cases():
    cases = {
        f"{target}/{name}/chain": Case(models.chain, precision=name, target=target)
        for target in TARGETS
        for name in PRECISIONS
    }
    for target in TARGETS:
        cases[f"{target}/w8a8/mobile"] = Case(models.mobile, target=target)
        cases[f"{target}/w8a8/norms"] = Case(models.norms, target=target)
    for name in ("w8a8", "w4g32", "w8a8-dynamic"):
        cases[f"onnxruntime/{name}/llama"] = Case(models.llama, {"kv_cache": True}, precision=name)
    cases["onnxruntime/w8a8/recurrent"] = Case(models.recurrent)
    cases["onnxruntime/w8a8/nearest"] = Case(models.chain, solver="nearest", ranges="percentile")
    cases["onnxruntime/w4a4/thorough"] = Case(models.chain, precision="w4a4", effort="thorough")
    cases["onnxruntime/w4a8/repaired"] = Reported(models.chain, precision="w4a8", min_snr_db=30)
    for make in (models.mobile, models.outliers, models.opaque, models.bert):
        cases[f"onnxruntime/w8a8/reported-{make.__name__}"] = Reported(make)
    cases["torch/w8a8/mobile"] = TorchFiles(models.mobile)
    cases["search/mixed/chain"] = Searched(models.chain, bits=5)
    cases["amct/w8a8/chain"] = Amct(models.chain)
    return cases


def run(case, with_files):
    """A refusal is a result too, and must stay one."""
    torch.manual_seed(0)
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for name, value in case.digests(Path(folder), with_files):
                found[name] = value
        except fq.Error as error:
            found["refusal"] = f"{type(error).__name__} after {len(found)} results"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], help="globs over TARGET/PRECISION/MODEL")
    parser.add_argument("--no-files", action="store_true", help="skip the exports, which take most of the time")
    options = parser.parse_args()
    os.environ["CI"] = "true"  # Importing OpenVINO would otherwise report to its makers.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    cases = {
        name: case for name, case in all_cases().items() if any(fnmatch.fnmatch(name, glob) for glob in options.only)
    }
    if not cases:
        parser.error(f"no case matches {options.only}")
    recorded = json.loads(options.file.read_text()) if options.action == "compare" else {}
    changed = []
    for name, case in cases.items():
        found = run(case, not options.no_files)
        if options.action == "record":
            recorded[name] = found
            options.file.write_text(json.dumps(recorded, indent=1))
            continue
        keys = found.keys() if options.no_files else found.keys() | recorded[name].keys()
        if differing := sorted(key for key in keys if found.get(key) != recorded[name].get(key)):
            changed.append(name)
            print(f"{name} differs in: {', '.join(differing)}", flush=True)
    print(f"{len(cases)} cases, {len(changed)} changed")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
