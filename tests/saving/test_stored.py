from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from stored.students import ARCHITECTURES, CASES, FEATURES, LATER, images, own_layers

import fxquant as fq
from fxquant.graph.info import info_of
from fxquant.saving.student import FORMAT
from fxquant.targets import target_of

STORED = Path(__file__).parents[1] / "stored"
FILES = sorted(STORED.glob("format*/*.safetensors"))
NO_FILE_HOLDS = {"mixed", "fcos", "experts"}  # HiFloat8, post-processing that cannot be scripted, and fused experts
AS_ONNX = {"opaque_model", "openvino_multiplier", "amct", "blocks", "adapters"}
RUNTIMES = {name: name for name in fq.targets.TARGETS} | {"orin": "tensorrt"}


def label(path):
    return f"{path.parent.name}/{path.stem}"


def as_parameter(path):
    is_quick = path.parent.name in ("format1", f"format{FORMAT}") and path.stem not in ARCHITECTURES
    return pytest.param(path, id=label(path), marks=[] if is_quick else [pytest.mark.slow])


def opened(path):
    case = CASES[path.stem]
    return fq.load(case.build(), case.inputs(2, 0), path, **case.needs)


def gives_its_answers(student, path):
    """Another CPU may round a value of a few samples the other way. A fault moves them all."""
    stored, found = load_file(path.with_suffix(".answers"))["answers"], CASES[path.stem].answers(student)
    errors = (found - stored).norm(dim=1) / stored.norm(dim=1)
    return bool((errors < 1e-5).sum() >= len(errors) / 2 and errors.max() < 0.2)


def test_each_format_has_its_students():
    first, second, latest = ({path.stem for path in FILES if path.parent.name == f"format{n}"} for n in (1, 2, FORMAT))
    assert first == CASES.keys() - LATER.keys() and second > FEATURES.keys()
    assert latest >= {*FEATURES, *LATER}


@pytest.mark.parametrize("path", [as_parameter(path) for path in FILES])
def test_a_stored_student_gives_its_answers_saves_again_and_exports(path, tmp_path):
    student, example = opened(path), CASES[path.stem].inputs(2, 0)
    assert gives_its_answers(student, path)
    target = target_of(student)
    assert target.runtime == RUNTIMES.get(target.name)
    for name, module in student.named_modules():
        assert getattr(module, "is_smoothing", False) == ("_smoothing" in name)
    if path.parent.name != f"format{FORMAT}":
        assert gives_its_answers(opened(fq.save(student, tmp_path / path.name)), path)
    is_like_an_older_one = any(other < path and other.stem == path.stem for other in FILES)
    if path.stem not in NO_FILE_HOLDS and not is_like_an_older_one:
        # Each export verifies itself, and TorchScript's is the quickest.
        assert (fq.export_onnx if path.stem in AS_ONNX else fq.export_torchscript)(student, example, tmp_path / "file")


def test_a_stored_student_keeps_its_preprocessing_and_labels():
    info = info_of(opened(STORED / "format8/frames.safetensors"))
    assert info.labels == list("abcd")
    assert list(info.preprocessing["mean"]) == [0.4, 0.5, 0.6]


@pytest.mark.parametrize("name", ["trained", "amct", "delayed_scaling", "vit"])
def test_the_answers_show_any_one_quantizer_that_is_off(name):
    student = opened(path := STORED / f"format1/{name}.safetensors")
    layers = [layer.weight_quantizer for layer in own_layers(student)]
    for quantizer in (*layers, *(m for m in student.modules() if isinstance(m, fq.nn.ActivationQuantizer))):
        with fq.quantizers_off(quantizer):
            assert not gives_its_answers(student, path)


@pytest.mark.parametrize("name", ["mobilenet_v2", "trained"])
def test_format_1_survives_an_edit_that_renames_nodes(name, monkeypatch):
    create_name = torch.fx.graph._Namespace.create_name

    def as_if_written_otherwise(self, candidate, item):
        if candidate in ("add", "mul"):
            create_name(self, candidate, None)
        return create_name(self, {"sigmoid": "logistic"}.get(candidate, candidate), item)

    names = opened(path := STORED / f"format1/{name}.safetensors").state_dict().keys()
    monkeypatch.setattr(torch.fx.graph._Namespace, "create_name", as_if_written_otherwise)
    student = opened(path)
    assert student.state_dict().keys() != names and gives_its_answers(student, path)


def test_format_1_names_what_it_needs_and_notices_damage_and_other_code(tmp_path):
    with pytest.raises(fq.CheckpointError, match="the rule `absorb_gain`, the rule `harden`"):
        fq.load(CASES["own_rules"].build(), images(2, 0), STORED / "format1/own_rules.safetensors")
    model, path = CASES["thorough"].build(), STORED / "format1/thorough.safetensors"
    (damaged := tmp_path / "damaged").write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(fq.CheckpointError, match="checksum"):
        fq.load(model, images(2, 0), damaged)
    model[2] = torch.nn.MaxPool2d(4)
    with pytest.raises(fq.CheckpointError, match="the student gives an error"):
        fq.load(model, images(2, 0), path)


def test_a_pruned_model_of_format_1_keeps_the_codes_that_its_solver_filled_in():
    """Today's students keep a model's zeros, and loading format 1 builds the student with today's layers."""
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4)).eval()
    model[0].weight.data[:, ::2] = 0
    stored = load_file(STORED / "pruned/answers.safetensors")
    student = fq.load(model, stored["inputs"], STORED / "pruned/format1.safetensors")
    assert student.get_submodule("0").integers(None).codes[:, ::2].any()
    torch.testing.assert_close(student(stored["inputs"]), stored["answers"])
