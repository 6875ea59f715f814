"""From a student to a `torch.export` program over flat tensors, or a refusal that names the line."""

import functools
import operator
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxquant.errors import ExportError
from fxquant.export.decompositions import Forms
from fxquant.export.decompositions.mode import collecting, require
from fxquant.export.interface import Interface, Sizes
from fxquant.export.refusals import ON_VALUES, TiedToSizes, refusal, to_fix, untraceable, users_line
from fxquant.export.sizes import Assumptions, Pinned, awkward, smallest
from fxquant.graph import nodes
from fxquant.graph.module import Captured, fetch, opaque_modules, regions
from fxquant.graph.state import preserved
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.tracing.symbols import is_users


def raising_unless(x: Tensor, is_fine: Tensor) -> Tensor:
    """`x`, by way of an index that is out of range unless `is_fine`. A file has no assertions.

    In ONNX, `onnx_guards` makes that an error in every runtime.
    """
    zero = torch.zeros(1, dtype=x.dtype).index_select(0, (1 - is_fine.long()).reshape(1)).reshape(())
    return x | zero if x.dtype == torch.bool else x + zero


class Flat(nn.Module):
    """Takes and returns plain tensors. It computes in float32, and converts at its edges."""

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
        sizes: dict[str, Any] = {}
        inputs = [x.float().clone() if x.is_floating_point() else x.clone() for x in tensors]
        for index, dims in enumerate(self.interface.free):
            for axis, label in dims.items():
                size = tensors[index].size(axis)
                if label in sizes and not torch.jit.is_tracing():
                    torch._check(size == sizes[label])  # one label, one size
                if label not in sizes and label in self.interface.multiples:
                    rest = torch.zeros((), dtype=torch.long) + size % self.interface.multiples[label]
                    inputs[index] = raising_unless(inputs[index], rest == 0)
                sizes[label] = size
        call = with_tensors(self.interface.example, inputs)
        with collecting(self.conditions), ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context(tensors))
            results = tensors_in(self.model(*call.args, **call.kwargs))
        for holds in self.conditions:
            results[0] = raising_unless(results[0], holds)
        return tuple(y.to(dtype).contiguous() for y, dtype in zip(results, self.dtypes, strict=True))


class _Unwrapped(Flat):
    def forward(self, *tensors: Tensor) -> Any:
        outputs = super().forward(*tensors)
        return outputs[0] if len(outputs) == 1 else outputs


class Exported(NamedTuple):
    program: torch.export.ExportedProgram
    edges: list[Sizes]
    """The sizes at which it has yet to be shown right."""
    has_decided: bool
    """Whether the model's own Python, or torch, decided on a free size."""


def _is_about_one(condition: Any) -> bool:
    """Whether it is `size > 1` and the like, and holds for all larger sizes."""
    is_negated = getattr(condition, "target", None) is torch.sym_not
    test = condition.args[0] if is_negated else condition
    kinds = (operator.eq, operator.le) if is_negated else (operator.gt, operator.ne)
    return (
        getattr(test, "target", None) in kinds and test.args[1] == 1 and getattr(test.args[0], "target", None) == "size"
    )


class FlatExport:
    def __init__(
        self,
        lowered: Captured,
        interface: Interface,
        dtypes: list[torch.dtype],
        forms: type[Forms],
        raises_beyond: bool = False,
    ) -> None:
        """With `raises_beyond`, a guard on sizes is no reason to refuse: the file raises an error where it breaks."""
        self.raises_beyond = raises_beyond
        self.model, self.interface, self.dtypes, self.forms = lowered, interface, dtypes, forms
        self.seen = Assumptions(interface)
        self._guards: list[tuple[Any, str, bool]] = []
        for _, graph in regions(lowered):
            for node in graph.graph.find_nodes(op="call_function", target=nodes.guard):
                node.target = self._guard_function(node.meta, _is_about_one(node.args[0]))
            graph.recompile()

    def _guard_function(self, meta: dict[str, Any], is_about_one: bool) -> Callable[[Any, str], None]:
        def guard(holds: Any, message: str) -> None:
            condition_and_line = message.partition("; capture the model")[0]
            problem = (
                f"a file has no guards, so it cannot leave a dimension free that this depends on: {condition_and_line}"
            )
            if not isinstance(holds, torch.SymBool):
                if not holds:
                    raise refusal(self.model, problem, kind=TiedToSizes)
            elif not self.seen.knows(condition := holds.node.expr):
                if not meta.get("only_checks") and not guard_or_false(holds):
                    raise refusal(self.model, problem, way_out=ON_VALUES)
            elif not meta.get("only_checks") and not self._raises_at(condition, is_about_one):
                self._guards.append((condition, problem, meta.get("matters_at_one", False)))
            elif any(self.seen.other_sides(condition)):  # the model's own assertion, which the file repeats
                self.seen.require(condition)
                require(holds)

        return guard

    def _raises_at(self, condition: Any, is_about_one: bool) -> bool:
        """An inner size of one, such as one frame of a sound, comes only from an input too short to be of use."""
        is_more_than_one = (set(sizes.values()) != {1} for sizes in self.seen.other_sides(condition))
        return (is_about_one or self.raises_beyond) and any(is_more_than_one)

    def _way_out(self, condition: Any, sizes: Sizes) -> str:
        labels = list(sizes)
        if step := self.seen.multiple_that_settles(condition, labels):
            declared = ", ".join(f"fxquant.FreeDim({label!r}, multiple_of={step})" for label in labels)
            return f"It holds for multiples of {step}, which {declared} declares in free_dims. {to_fix(labels)}"
        return f"{to_fix(labels)}. Or quantize on data with sizes such as {sizes} too, if one path can serve both"

    def _traced(self, tensors: list[Tensor], seen: Assumptions, shapes: Any = None) -> torch.export.ExportedProgram:
        forms = functools.partial(self.forms.applied, self.model)
        flat = _Unwrapped(self.model, self.interface, self.dtypes, seen.watching, lambda _: forms())
        with preserved(fetch(self.model, path) for path in opaque_modules(self.model)):  # which may keep a size
            return torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes, strict=False)

    def _is_rejected(self, sizes: Sizes, anywhere: bool = False) -> bool:
        """Whether the model's own code raises an error there. No values are computed, so any size will do."""
        pairs = zip(tensors_in(self.interface.example), self.interface.shapes(sizes), strict=True)
        try:
            self._traced([x.new_zeros(()).expand(shape) for x, shape in pairs], Assumptions(self.interface))
        except Exception as error:
            is_wrong_size = anywhere and not isinstance(error, ExportError)  # which a broken guard raises
            return is_wrong_size or is_users(traceback.extract_tb(error.__traceback__)[-1].filename)
        return False

    def _program(self) -> torch.export.ExportedProgram:
        # torch.export takes a size of zero or one for a constant.
        example = self.interface.resized({label: 2 for label, size in self.interface.sizes.items() if size < 2})
        shapes = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in self.interface.free)
        try:
            return self._traced([x.contiguous() for x in tensors_in(example)], self.seen, (shapes,))
        except ExportError:
            raise
        except Pinned as pinned:
            problem = f"it needs `{pinned.label}` as a plain number, as a loop over it does"
            way_out = f"{to_fix([pinned.label])}. export_torchscript keeps loops"
            raise refusal(self.model, problem, users_line(self.model, pinned.stack), way_out) from None
        except Exception as error:
            raise untraceable(self.model, error) from error

    def run(self) -> Exported:
        program, seen = self._program(), self.seen
        for condition, problem, matters_at_one in dict.fromkeys(self._guards):
            for sizes in seen.other_sides(condition):
                if matters_at_one or set(sizes.values()) != {1}:
                    raise refusal(self.model, problem, None, self._way_out(condition, sizes), TiedToSizes)
        checks = set()
        for decision in dict.fromkeys(seen.decisions):
            for sizes in seen.other_sides(decision.condition):
                if set(sizes.values()) == {1}:  # verification tries the size one
                    continue
                if not self._is_rejected(sizes):
                    problem = f"{decision.line} decides otherwise at {sizes}, and a file holds only one side"
                    raise refusal(self.model, problem, None, self._way_out(decision.condition, sizes), TiedToSizes)
                checks.add(decision)
        if checks:  # which are known to be checks only now
            self.seen = seen = Assumptions(self.interface, checks)
            program = self._program()
        edges = seen.edges()
        affordable = seen.affordable(program, edges)
        for sizes in edges:
            is_nearest = all(sizes != {label: 2 * size for label, size in other.items()} for other in edges)
            if is_nearest and sizes not in affordable and not self._is_rejected(sizes, anywhere=True):
                problem = f"torch.export vouches for the graph only short of {sizes}, too large a size to try"
                raise refusal(self.model, problem, None, to_fix(sizes), TiedToSizes)
        unvouched = [sizes for sizes in awkward(self.interface) if not seen.vouches_for(sizes)]
        return Exported(
            program,
            affordable + unvouched + seen.affordable(program, seen.refused),
            bool(seen.decisions) or len(edges) > len(smallest(self.interface)),
        )
