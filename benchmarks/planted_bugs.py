"""Plants bugs in the galleries' passes, one at a time, and counts those that `check_pass` finds at its default budget.

python -m benchmarks.planted_bugs [--held-out] [--no-shrink] [--seed N] [--only GLOB]
"""

import argparse
import contextlib
import fnmatch
import io
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fxquant.testing import check_pass, networks, transformers

ROOT = Path(__file__).parent.parent


class Subject(NamedTuple):
    path: str
    step: Callable[[dict[str, Any]], Any]
    """Makes the pass from the names that the file defines."""
    examples: Callable[[Any], Any]
    """Makes the strategy from the pass."""
    bugs: dict[str, tuple[str, str]]
    """The right text and the wrong text of each bug."""


def smoothing(names: dict[str, Any]) -> Callable[[Any], Any]:
    """SmoothQuant needs data that fits the network, so it observes each graph's own example."""
    return lambda graph: names["SmoothQuant"]([graph.example.args])(graph)


SUBJECTS = [
    Subject(
        "passes/cross_layer_equalization.py",
        lambda names: names["CrossLayerEqualization"](),
        lambda _: networks(),
        {
            "bias not scaled": ("first.bias /= factors", "pass"),
            "missing bias assumed": ("if first.bias is not None:", "if True:"),
            "dead channel": ("torch.where(ours * theirs > 0, (ours / theirs).sqrt(), 1)", "(ours / theirs).sqrt()"),
            "second reader": ("len(op.node.users) == 1", "len(op.node.users) >= 1"),
            "shared conv": ("uses[parameter] == 1", "uses[parameter] >= 1"),
            "any op between": (' and act.kind == "relu"', ""),
            "groups ignored": ("factors.view(second.groups, 1, -1, 1, 1)", "factors.view(1, 1, -1, 1, 1)"),
        },
    ),
    Subject(
        "patterns/norm_before_conv.py",
        lambda names: names["fold_norm_forward"],
        lambda rule: networks(containing=rule),
        {
            "default epsilon": ("norm.eps", "1e-5"),
            "padding ignored": (' or layer.padding not in ((0, 0), "valid")', ""),
            "old bias dropped": ("shift if layer.bias is None else layer.bias + shift", "shift"),
            "sign lost": ("gain = norm.weight /", "gain = norm.weight.abs() /"),
            "wrong axis": ("gain[:, None, None]", "gain[:, None, None, None]"),
            "affine assumed": (" or norm.weight is None", ""),
        },
    ),
    Subject(
        "patterns/merge_qkv.py",
        lambda names: names["merge_qkv"],
        lambda _: transformers(),
        {
            "results reversed": ("]), layers, inline", "]), layers[::-1], inline"),
            "mixed biases": ("if any(layer.bias", "if all(layer.bias"),
            "ones for no bias": ("new_zeros", "new_ones"),
            "split by tokens": ("split(self.sizes, -1)", "split(self.sizes, 1)"),
        },
    ),
    Subject(
        "passes/smoothquant.py",
        smoothing,
        lambda _: transformers(),
        {
            "norm's bias not scaled": ("in norm.parameters():", "in [norm.weight]:"),
            "only the first reader": ("        for linear in linears:\n", "        for linear in linears[:1]:\n"),
            "tied weight": ("uses[parameter] == 1", "uses[parameter] >= 1"),
        },
    ),
]

# These bugs were written after the kit had been tuned on those above.
HELD_OUT = [
    SUBJECTS[0]._replace(
        bugs={
            "stops after one round": ("range(1000)", "range(1)"),
            "transposed conv taken": (
                "type(op.module) is nn.Conv2d",
                "type(op.module) in (nn.Conv2d, nn.ConvTranspose2d)",
            ),
        }
    ),
    SUBJECTS[1]._replace(
        bugs={
            "one tap for the kernel": ("layer.weight.sum((2, 3))", "layer.weight[:, :, 0, 0]"),
            "mean not scaled": ("norm.running_mean * gain", "norm.running_mean"),
        }
    ),
    SUBJECTS[2]._replace(
        bugs={
            "half precision": ("for layer in layers]))", "for layer in layers]).half().float())"),
            "results not contiguous": ("parts[index].contiguous()", "parts[index]"),
        }
    ),
    Subject(
        "patterns/fuse_by_example.py",
        lambda names: names["fuse_swiglu"],
        lambda rule: networks(containing=rule),
        {"overwrites its input": ("return swiglu(a, b)", "return F.silu(a, inplace=True) * b")},
    ),
    Subject(
        "patterns/repvgg.py",
        lambda names: names["merge_branches"],
        lambda rule: networks(containing=rule),
        {
            "kernel off centre": ("[1] * 4", "[0, 2, 0, 2]"),
            "identity of one group": (".weight, merged.groups)", ".weight)"),
            "branches not compared": ("!= (narrow.module.stride, narrow.module.groups)", "is None"),
        },
    ),
]


def failure_of(subject: Subject, source: str, seed: int, shrink: bool) -> Exception | None:
    names: dict[str, Any] = {"__name__": "planted"}
    exec(compile(source, subject.path, "exec"), names)
    step = subject.step(names)
    examples = subject.examples(step)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            check_pass(step, examples, seed=seed, shrink=shrink)
    except Exception as error:
        return error
    return None


def modules_in(failure: Exception) -> int | None:
    """The modules of the failing network. None if no network failed, as when the pass changed nothing."""
    notes = [note for note in getattr(failure, "__notes__", []) if "failing =" in note]
    return len(re.findall(r"self\.\w+ = (trained\()?nn\.", notes[0])) if notes else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-shrink", action="store_true", help="report the first failing network, which is quicker")
    parser.add_argument("--held-out", action="store_true", help="plant the bugs that the kit was not tuned on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="*", help="a glob of the galleries' files")
    options = parser.parse_args()
    found = planted = 0
    for subject in HELD_OUT if options.held_out else SUBJECTS:
        if not fnmatch.fnmatch(subject.path, options.only):
            continue
        source = (ROOT / subject.path).read_text()
        if failure := failure_of(subject, source, options.seed, shrink=False):
            print(f"{subject.path} fails with no bug planted, so it is not counted: {failure}", flush=True)
            continue
        for name, (right, wrong) in subject.bugs.items():
            if source.count(right) != 1:
                raise SystemExit(f"{subject.path} must hold {right!r} exactly once")
            started = time.process_time()
            failure = failure_of(subject, source.replace(right, wrong), options.seed, shrink=not options.no_shrink)
            modules = modules_in(failure) if failure else None
            verdict = "missed" if modules is None else f"found with {modules} modules"
            print(f"{subject.path}, {name}: {verdict}, in {time.process_time() - started:.1f} CPU seconds", flush=True)
            planted += 1
            found += modules is not None
    print(f"Found {found} of {planted}.")


if __name__ == "__main__":
    main()
