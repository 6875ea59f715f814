"""Why a model cannot be exported: the operation, the user's line, and a way out."""

import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import fx

from fxquant.errors import ExportError, summary
from fxquant.graph.module import Captured, opaque_modules, regions
from fxquant.tracing.source_lines import is_users, source_line

Place = tuple[str, int | None]
"""A file and a line in it."""

# Frames above this file belong to the program that asked for the export, and not to the model.
_OUTERMOST = str(Path(__file__).with_name("flat.py"))
# Frames of these libraries, and of generated code, come between the lines of the model.
_PLUMBING = re.compile(r"^<|[\\/](sympy|onnxscript|onnx_ir|unittest|contextlib)\b")
_READS_VALUES = re.compile(r"data-dependent|DataDependent|\.numpy\(\)")
_MOST_LISTED = 5  # A longer list of opaque modules would bury the way out.

ON_VALUES = (
    "Write the decision with torch.where or torch.cond, export the part before it with fxquant.cut, "
    "or use export_torchscript, which keeps branches and loops"
)
NO_SUCH_OPERATOR = (
    "Write that line with other operations, export the part before it with fxquant.cut, or use export_torchscript"
)


class TiedToSizes(ExportError):
    """The model itself is in the way, and not the exporter, so no other exporter is tried."""


class Unverified(ExportError):
    """The file was written, and its runtime does not give the student's result with it."""


def whole_reason(error: BaseException) -> str:
    """Every line of an error's message. A runtime often says where it failed on the first, and why on the last."""
    text = str(error.args[0]) if isinstance(error, ExportError) else f"{type(error).__name__}: {error}"
    return "\n  ".join(line.strip() for line in text.splitlines() if line.strip())


def refusal(
    model: Captured, problem: str, line: str | None = None, way_out: str = "", kind: type[ExportError] = ExportError
) -> ExportError:
    """The error to raise. It also lists the model's opaque modules, which are often the cause."""
    where = f" at {line}" if line else ""
    lines = [f"the model cannot be exported{where}: {problem}"]
    for path, why in list(opaque_modules(model).items())[:_MOST_LISTED]:
        lines.append(f"  `{path or 'the model'}` runs its own Python: {why}")
    if way_out:
        lines.append(f"{way_out}.")
    return kind("\n".join(lines))


def to_fix(labels: Iterable[str]) -> str:
    """The way out where these dimensions cannot be dynamic."""
    steps = ["pass free_batch=False" if label == "batch" else f"leave `{label}` out of free_dims" for label in labels]
    return f"To fix that size, {' and '.join(steps)}"


def users_line(model: Captured, stack: Iterable[Place]) -> str | None:
    """The innermost line of the model's own code. A line of a graph stands for the line that it was traced from."""
    graphs = {type(graph).forward.__code__.co_filename: graph for _, graph in regions(model)}
    for filename, number in reversed(list(stack)):
        if filename == _OUTERMOST:
            break
        if filename in graphs:
            name = linecache.getline(filename, number or 0).partition("=")[0].strip()
            node = next((node for node in graphs[filename].graph.nodes if node.name == name), None)
            if node and node.meta.get("source"):
                return node.meta["source"]
        elif is_users(filename) and not _PLUMBING.search(filename):
            return source_line(filename, number)
    return None


def places_in(stack_trace: str) -> list[Place]:
    return [(filename, int(number)) for filename, number in re.findall(r'File "(.+?)", line (\d+)', stack_trace)]


def untraceable(model: Captured, error: BaseException) -> ExportError:
    """The refusal for an error that `torch.export` raised while it ran the model."""
    line = users_line(model, [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)])
    if _READS_VALUES.search(f"{type(error)} {error}"):
        return refusal(model, "it needs tensor values in Python", line, ON_VALUES)
    return refusal(model, summary(error), line, NO_SUCH_OPERATOR)


def untranslatable(model: Captured, error: BaseException) -> ExportError:
    """The refusal for an error in translating an exported program to ONNX."""
    *_, root_cause = _causes(error)
    node = _node_being_translated(error)
    if node is None:
        return refusal(model, summary(root_cause), way_out=NO_SUCH_OPERATOR)
    line = users_line(model, places_in(node.meta.get("stack_trace") or ""))
    return refusal(model, f"`{node.target}` cannot be written as ONNX ({summary(root_cause)})", line, NO_SUCH_OPERATOR)


def _node_being_translated(error: BaseException) -> fx.Node | None:
    """The exporter's error does not hold the node, but a local variable in its traceback does."""
    innermost = None
    for cause in _causes(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            for value in frame.f_locals.values():
                if isinstance(value, fx.Node) and value.op == "call_function":
                    innermost = value
    return innermost


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
