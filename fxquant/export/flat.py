"""From a student to a `torch.export` program over flat tensors, or a refusal that names the line."""

import operator
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fxquant.errors import ExportError
from fxquant.export.decompositions import Decompositions
from fxquant.export.decompositions.mode import collecting, require
from fxquant.export.interface import Interface, Sizes
from fxquant.export.refusals import ON_VALUES, TiedToSizes, refusal, to_fix, untraceable, users_line
from fxquant.export.sizes import Assumptions, Decision, Pinned, awkward_sizes, smallest_sizes
from fxquant.graph import nodes
from fxquant.graph.module import Captured, fetch, opaque_modules, regions
from fxquant.graph.state import preserved
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.internals.torch import assume, expression_of, guard_or_false, is_jit_tracing
from fxquant.tracing.source_lines import is_users


def raising_unless(x: Tensor, is_fine: Tensor) -> Tensor:
    """`x`, by way of an index that is out of range unless `is_fine`. A file has no assertions.

    In ONNX, `onnx/guards.py` makes that an error in every runtime.
    """
    zero = torch.zeros(1, dtype=x.dtype).index_select(0, (1 - is_fine.long()).reshape(1)).reshape(())
    return x | zero if x.dtype == torch.bool else x + zero


class Flat(nn.Module):
    """A model that takes and returns plain tensors. It computes in float32, and converts at its edges.

    Each of the `contexts` is given the inputs, and is entered while the model runs.
    """

    def __init__(
        self,
        model: nn.Module,
        interface: Interface,
        dtypes: list[torch.dtype],
        *contexts: Callable[[tuple[Tensor, ...]], AbstractContextManager[Any]],
    ) -> None:
        super().__init__()
        self.model, self.interface, self.dtypes, self.contexts = model, interface, dtypes, contexts
        self.conditions: list[Tensor] = []
        """What the model's graphs require of the input, as they come to it. Where one is false, the file raises."""
        self.eval().requires_grad_(False)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        self.conditions.clear()
        inputs = [x.float().clone() if x.is_floating_point() else x.clone() for x in tensors]
        self._check_sizes(tensors, inputs)
        call = with_tensors(self.interface.example, inputs)
        with collecting(self.conditions), ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context(tensors))
            results = tensors_in(self.model(*call.args, **call.kwargs))
        for holds in self.conditions:
            results[0] = raising_unless(results[0], holds)
        return tuple(y.to(dtype).contiguous() for y, dtype in zip(results, self.dtypes, strict=True))

    def _check_sizes(self, tensors: tuple[Tensor, ...], inputs: list[Tensor]) -> None:
        """Tie together the axes of one label. Make `inputs` raise at a size that was not declared."""
        sizes: dict[str, Any] = {}
        for index, labels in enumerate(self.interface.free):
            for axis, label in labels.items():
                size = tensors[index].size(axis)
                if label in sizes and not is_jit_tracing():
                    assume(size == sizes[label])
                if label not in sizes and label in self.interface.multiples:
                    rest = torch.zeros((), dtype=torch.long) + size % self.interface.multiples[label]
                    inputs[index] = raising_unless(inputs[index], rest == 0)
                sizes[label] = size
        bounds = self.interface.bounds
        if len(bounds) > 1:  # ExecuTorch bounds only the number of a tensor's values, so one size could pass its own.
            self.conditions += [torch.zeros((), dtype=torch.long) + sizes[label] <= bounds[label] for label in bounds]


class _Unwrapped(Flat):
    """A single output is returned without a tuple around it."""

    def forward(self, *tensors: Tensor) -> Any:
        outputs = super().forward(*tensors)
        return outputs[0] if len(outputs) == 1 else outputs


class Exported(NamedTuple):
    program: ExportedProgram
    edges: list[Sizes]
    """The sizes at which verification has yet to show that the program is right."""
    has_decided: bool
    """Whether the model's own Python, or torch, decided on a dynamic size."""


class _Guard(NamedTuple):
    """A guard on dynamic sizes. `condition` is a SymPy expression, and `problem` is the refusal if it can break."""

    condition: Any
    problem: str
    matters_at_one: bool


def _excludes_only_one(condition: Any) -> bool:
    """Whether the node `condition` is like `size > 1`, and so holds for all larger sizes."""
    comparison = condition
    kinds: tuple[Any, ...] = (operator.gt, operator.ne)
    if getattr(condition, "target", None) is torch.sym_not:
        comparison = condition.args[0]
        kinds = (operator.eq, operator.le)
    if getattr(comparison, "target", None) not in kinds:
        return False
    left, right = comparison.args
    return right == 1 and getattr(left, "target", None) == "size"


def _are_all_one(sizes: Sizes) -> bool:
    return set(sizes.values()) == {1}


class FlatExport:
    """Runs `torch.export`, and refuses a model whose program would hold for only some of the dynamic shapes."""

    def __init__(
        self,
        lowered: Captured,
        interface: Interface,
        dtypes: list[torch.dtype],
        decompositions: type[Decompositions],
        raises_beyond: bool = False,
    ) -> None:
        """With `raises_beyond`, a guard on sizes is no reason to refuse: the file raises an error where it breaks."""
        self.raises_beyond = raises_beyond
        self.model, self.interface, self.dtypes, self.decompositions = lowered, interface, dtypes, decompositions
        self.assumptions = Assumptions(interface)
        self._guards: list[_Guard] = []
        decompositions.prepare(lowered)
        for _, graph in regions(lowered):
            for node in graph.graph.find_nodes(op="call_function", target=nodes.guard):
                node.target = self._guard_function(node.meta, _excludes_only_one(node.args[0]))
            graph.recompile()

    def _guard_function(self, meta: dict[str, Any], excludes_only_one: bool) -> Callable[[Any, str], None]:
        """What replaces a guard while the graph is exported."""
        is_assertion = meta.get("only_checks")

        def guard(holds: Any, message: str) -> None:
            condition_and_line = message.partition("; capture the model")[0]
            problem = (
                f"a file has no guards, so it cannot have a dynamic shape that this depends on: {condition_and_line}"
            )
            if not isinstance(holds, torch.SymBool):
                if not holds:
                    raise refusal(self.model, problem, kind=TiedToSizes)
                return
            condition = expression_of(holds)
            if not self.assumptions.knows(condition):
                if not is_assertion and not guard_or_false(holds):
                    raise refusal(self.model, problem, way_out=ON_VALUES)
            elif not is_assertion and not self._may_raise(condition, excludes_only_one):
                self._guards.append(_Guard(condition, problem, meta.get("matters_at_one", False)))
            elif any(self.assumptions.other_sides(condition)):  # The file raises an error where the graph would.
                self.assumptions.require(condition)
                require(holds)

        return guard

    def _may_raise(self, condition: Any, excludes_only_one: bool) -> bool:
        """Whether the file may raise an error where the guard breaks, in place of a refusal now.

        An inner size of one, such as one frame of a sound, comes only from an input too short to be of use.
        """
        if not (excludes_only_one or self.raises_beyond):
            return False
        return not all(map(_are_all_one, self.assumptions.other_sides(condition)))

    def _way_out(self, condition: Any, sizes: Sizes) -> str:
        labels = list(sizes)
        if step := self.assumptions.multiple_that_settles(condition, labels):
            declared = ", ".join(f"fxquant.FreeDim({label!r}, multiple_of={step})" for label in labels)
            return f"It holds for multiples of {step}, which {declared} declares in free_dims. {to_fix(labels)}"
        return f"{to_fix(labels)}. Or quantize on data with sizes such as {sizes} too, if one path can serve both"

    def _traced(self, tensors: list[Tensor], assumptions: Assumptions, shapes: Any = None) -> ExportedProgram:
        contexts = (assumptions.watching, lambda _: self.decompositions.applied(self.model))
        flat = _Unwrapped(self.model, self.interface, self.dtypes, *contexts)
        with preserved(fetch(self.model, path) for path in opaque_modules(self.model)):  # Python may store a size.
            return torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes, strict=False)

    def _is_rejected(self, sizes: Sizes, anywhere: bool = False) -> bool:
        """Whether the model's own code, or with `anywhere` torch's too, raises an error at these sizes.

        No values are computed, so the sizes may be very large.
        """
        pairs = zip(tensors_in(self.interface.example), self.interface.shapes(sizes), strict=True)
        try:
            self._traced([x.new_zeros(()).expand(shape) for x, shape in pairs], Assumptions(self.interface))
        except Exception as error:
            is_wrong_size = anywhere and not isinstance(error, ExportError)  # A broken guard raises that.
            return is_wrong_size or is_users(traceback.extract_tb(error.__traceback__)[-1].filename)
        return False

    def _program(self) -> ExportedProgram:
        # torch.export takes a size of zero or one for a constant.
        example = self.interface.resized({label: 2 for label, size in self.interface.sizes.items() if size < 2})
        dynamic = dict.fromkeys(self.interface.sizes, torch.export.Dim.DYNAMIC)
        dynamic |= {label: torch.export.Dim.DYNAMIC(max=most) for label, most in self.interface.bounds.items()}
        shapes = tuple({axis: dynamic[label] for axis, label in dims.items()} for dims in self.interface.free)
        try:
            return self._traced([x.contiguous() for x in tensors_in(example)], self.assumptions, (shapes,))
        except ExportError:
            raise
        except Pinned as pinned:
            problem = f"it needs `{pinned.label}` as a plain number, as a loop over it does"
            way_out = f"{to_fix([pinned.label])}. export_torchscript keeps loops"
            raise refusal(self.model, problem, users_line(self.model, pinned.stack), way_out) from None
        except Exception as error:
            raise untraceable(self.model, error) from error

    def run(self) -> Exported:
        program = self._program()
        self._refuse_breakable_guards()
        checks = self._decisions_that_only_check()
        if checks:  # The file must repeat these, and only a second export can put them in.
            self.assumptions = Assumptions(self.interface, checks)
            program = self._program()
        assumptions = self.assumptions
        edges = assumptions.edges()
        affordable = assumptions.affordable(program, edges)
        self._refuse_untestable_edges(edges, affordable)
        unvouched = [sizes for sizes in awkward_sizes(self.interface) if not assumptions.vouches_for(sizes)]
        has_decided = bool(assumptions.decisions) or len(edges) > len(smallest_sizes(self.interface))
        refused = assumptions.affordable(program, assumptions.refused)
        return Exported(program, affordable + unvouched + refused, has_decided)

    def _refuse_breakable_guards(self) -> None:
        for condition, problem, matters_at_one in dict.fromkeys(self._guards):
            for sizes in self.assumptions.other_sides(condition):
                if matters_at_one or not _are_all_one(sizes):
                    raise refusal(self.model, problem, None, self._way_out(condition, sizes), TiedToSizes)

    def _decisions_that_only_check(self) -> set[Decision]:
        """The branches of the model's Python whose other side raises an error. Any other branch is refused."""
        checks = set()
        for decision in dict.fromkeys(self.assumptions.decisions):
            for sizes in self.assumptions.other_sides(decision.condition):
                if _are_all_one(sizes):  # Verification tries the size one.
                    continue
                if not self._is_rejected(sizes):
                    problem = f"{decision.line} takes another branch at {sizes}, and a file holds only one branch"
                    raise refusal(self.model, problem, None, self._way_out(decision.condition, sizes), TiedToSizes)
                checks.add(decision)
        return checks

    def _refuse_untestable_edges(self, edges: list[Sizes], affordable: list[Sizes]) -> None:
        doubled = [{label: 2 * size for label, size in sizes.items()} for sizes in edges]
        for sizes in edges:
            if sizes in affordable or sizes in doubled:  # A doubled size only repeats the test of a nearer edge.
                continue
            if not self._is_rejected(sizes, anywhere=True):
                problem = f"torch.export guarantees the graph only below {sizes}, which is too large to verify"
                raise refusal(self.model, problem, None, to_fix(sizes), TiedToSizes)
