"""What fxquant needs in order to be imported, and what it leaves installed."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

import fxquant as fq
from fxquant.algorithms import kinds
from fxquant.cli import files, options
from fxquant.targets import DEFAULT_TARGET, TARGETS

ROOT = Path(__file__).parents[1]
WITHOUT_TORCHSCRIPT = """
import sys
import torch

class OnlyForTorch(type(sys)):
    "Today's torch still needs the module itself, to look up its operators."

    def __getattribute__(self, name):
        if sys._getframe(1).f_globals["__name__"].startswith("fxquant"):
            raise AttributeError(f"torch.jit.{name} is gone")
        return super().__getattribute__(name)

torch.jit.__class__ = OnlyForTorch

import fxquant as fq

assert torch.ops.fxquant.quant_max and "fxquant.passes" not in sys.modules
assert fq.graph.Leaf is fq.Leaf

ON_USE = {"torchvision", "onnx", "onnx_ir", "onnxscript", "onnxruntime", "openvino", "executorch", "ai_edge_litert"}
assert not ON_USE & sys.modules.keys(), ON_USE & sys.modules.keys()

model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval(), torch.randn(16, 3, 8, 8)
student = fq.load(model, x, fq.save(fq.quantize(model, x, x), "student.safetensors"))
assert fq.report(model, student, x).output_snr_db > 25
assert not ON_USE & sys.modules.keys(), ON_USE & sys.modules.keys()
"""


def test_a_student_is_made_without_torchscript_torchvision_or_any_runtime(tmp_path):
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCHSCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def project_of(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_the_placeholder_meets_the_need_for_onnx_runtime_with_as_new_a_gpu_build():
    """`make test-beside-gpu` installs both for real."""
    placeholder = project_of(ROOT / "packaging/keep-onnxruntime-gpu")
    needs = {each.name: each for each in map(Requirement, project_of(ROOT)["dependencies"])}
    need = needs[placeholder["name"]]
    assert placeholder["version"] in need.specifier
    assert placeholder["dependencies"] == [f"onnxruntime-gpu{need.specifier}"]


def run_python(*words):
    """The names of the modules that the process imported."""
    done = subprocess.run([sys.executable, "-X", "importtime", *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_needs_no_torch(tmp_path):
    script = tmp_path / "fxquant"
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r}); from fxquant.cli import main; main()")
    for words in (["-m", "fxquant", "--help"], [script, "quantize", "--help"]):
        imported = run_python(*words)
        assert "fxquant.cli.options" in imported
        assert not {"torch", "numpy"} & imported


def test_the_options_name_what_the_library_has():
    assert (*TARGETS,) == options.TARGETS
    assert options.TARGETS[0] == DEFAULT_TARGET.name
    assert (*files.kinds(),) == options.SUFFIXES
    assert (*kinds.KINDS,) == options.OUTPUT_KINDS


def test_each_public_name_is_the_one_that_type_checkers_see():
    declared = {}
    for node in ast.walk(ast.parse(Path(fq.__file__).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fxquant"):
            exec(ast.unparse(node), declared)
    del declared["__builtins__"]
    assert declared == {name: getattr(fq, name) for name in fq.__all__}
    assert set(fq.__all__) <= set(dir(fq))
    assert not any(hasattr(fq, name) for name in ("quantise", "__main__", "nn.layer"))


def imports_by_module():
    """For each module, the modules and the names that it imports at its top level, in order."""
    found = {}
    for path in (ROOT / "fxquant").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        statements = re.findall(r"^from (fxquant[\w.]*) import (\([^)]*\)|[\w, ]*)", path.read_text(), re.MULTILINE)
        found[name] = [(source, re.findall(r"(\w+)(?: as \w+)?", names)) for source, names in statements]
    return found


def test_any_module_can_be_the_first_to_be_imported():
    """A pickle or a public name may ask for any. Real imports would take minutes, so they are only followed."""
    imports = imports_by_module()

    def follow(module, started, bound):
        if module != "fxquant":
            follow(module.rpartition(".")[0], started, bound)
        if module in started:
            return
        started.add(module)
        bound[module] = set()  # A module is in here while it is half imported.
        for source, names in imports[module]:
            follow(source, started, bound)
            for name in names:
                if f"{source}.{name}" in imports:
                    follow(f"{source}.{name}", started, bound)
                else:
                    assert source not in bound or name in bound[source], " > ".join([*bound, f"{source}.{name}"])
                bound[module].add(name)
        del bound[module]

    for first in imports:
        follow(first, set(), {})
