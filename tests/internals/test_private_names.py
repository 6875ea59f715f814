"""Each library's private names lie in one module, and the source has no use for `unittest.mock`."""

import ast
import re
from pathlib import Path

import pytest
from torch import nn

import fxquant

ROOT = Path(fxquant.__file__).parent
HOMES = {"internals/torch.py", "integrations/torchvision/internals.py", "runtimes/executorch/backend.py"}
EXEMPT = {
    "export/torch/run.py": {"torch._inductor"},  # The worker cannot import fxquant.
    "runtimes/executorch/run.py": {"_threadpool_get_thread_count", "_unsafe_reset_threadpool"},  # Likewise.
    # Each name of transformers has this one use. Experts are checked against the model, and the hash may be missing.
    "integrations/transformers/experts.py": {"_apply_gate", "_apply_post_expert_norm"},
    "integrations/transformers/side_files.py": {"_commit_hash"},
    "saving/modules.py": {"_modules", "_parameters", "_buffers"},  # These strings are keys of the file format.
}
STANDARD_LIBRARY = {"_getframe", "_exit", "_asdict", "_fields", "_field_defaults", "_make", "_replace"}
MODULE_FIELDS = {name for name in vars(nn.Module()) if name.startswith("_")}
BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "patched"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined_in(tree):
    """The names of functions, classes, variables and attributes of `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name


def imports_of(tree):
    """The line, the name that is bound and the full name of each import from another library."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if not (prefix + alias.name).startswith("fxquant"):
                    yield node.lineno, alias.asname or alias.name.partition(".")[0], prefix + alias.name


def foreign_private_names(tree, own_names):
    """A private name is another library's if it is read from an import, or if fxquant defines no such name."""
    imported = set()
    for line, bound, full_name in imports_of(tree):
        imported.add(bound)
        if any(is_private(part) or part == "experimental" for part in full_name.split(".")):
            yield line, full_name
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="aten") | ast.Attribute(attr="aten")):
                pass  # ATen's operators, such as `_softmax`, are a public opset.
            case ast.Attribute(value=owner, attr=name) if is_private(name) or name == "experimental":
                is_on_import = re.fullmatch(r"[\w.]+", text := ast.unparse(owner)) and text.split(".")[0] in imported
                if name not in STANDARD_LIBRARY and (is_on_import or name not in own_names):
                    yield node.lineno, name
            case ast.Call(func=ast.Name(id=function), args=[_, ast.Constant(value=str(name)), *_]):
                if function in BY_NAME and is_private(name) and name not in own_names | STANDARD_LIBRARY:
                    yield node.lineno, name
            case ast.Constant(value=str(name)) | ast.keyword(arg=name) if name in MODULE_FIELDS:
                yield node.lineno, name


@pytest.fixture(scope="module")
def trees():
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def test_no_other_module_uses_a_private_name_of_a_library(trees):
    others = {path: tree for path, tree in trees.items() if path not in HOMES}
    own_names = {name for tree in others.values() for name in defined_in(tree)} - MODULE_FIELDS
    found = [
        f"{path}:{line} {name}"
        for path, tree in others.items()
        for line, name in foreign_private_names(tree, own_names)
        if name not in EXEMPT.get(path, ())
    ]
    assert not found, "Put these behind helpers in one of HOMES:\n" + "\n".join(sorted(found))


def test_the_source_does_not_import_mock(trees):
    found = [path for path, tree in trees.items() if any("unittest" in name for *_, name in imports_of(tree))]
    assert not found, "Use fxquant.internals.patching for another library's objects, and arguments for our own."


@pytest.mark.parametrize(
    ("source", "is_foreign"),
    [
        ("from torch._inductor import config", True),
        ("import torch.fx.experimental.proxy_tensor", True),
        ("import torch; torch._check(x)", True),
        ("x._version", True),
        ("self._modules", True),
        ("vars(module)['_buffers']", True),
        ("hasattr(x, '_schema')", True),
        ("job._check(x)", False),
        ("aten._softmax.default", False),
        ("point._asdict()", False),
    ],
)
def test_the_scan_tells_a_librarys_names_from_our_own(source, is_foreign):
    assert any(foreign_private_names(ast.parse(source), {"_check"})) == is_foreign
