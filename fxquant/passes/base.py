"""What a pass is. Calling a pass never changes its argument: it edits a copy."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from torch import Tensor, fx
from torch.fx.passes.dialect.common.cse_pass import CSEPass

from fxquant.errors import ConfigError, PassError, summary
from fxquant.graph.analysis import bind
from fxquant.graph.calls import Call
from fxquant.graph.copying import clone
from fxquant.graph.examples import annotate_again, annotate_new_nodes, give_example
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, Scope, generate_postponed_code, postponing_code, regions, shallow_copy
from fxquant.graph.slices import nodes_to_slices, slices_to_nodes
from fxquant.graph.state import isolated, preserved
from fxquant.graph.trees import tensors_in
from fxquant.integrations.transformers.fallback import hand_over_generate
from fxquant.targets import DEFAULT_TARGET, Target, as_target

AnyPass = TypeVar("AnyPass", bound="Pass")


def adopt(graph: fx.GraphModule) -> Captured:
    """Take over a GraphModule from elsewhere, such as `symbolic_trace`. It is not copied."""
    if isinstance(graph, Captured):
        return graph
    return Captured.around(shallow_copy(_require_graph(graph), Scope), graph.graph)


def _require_graph(graph: Any) -> fx.GraphModule:
    if not isinstance(graph, fx.GraphModule):
        raise ConfigError(f"a pass takes a GraphModule, not a {type(graph).__name__}; call fxquant.capture first")
    return graph


class Pass:
    """A step from graph to graph. Calling a pass returns an edited copy of the graph.

    Override `edit` to change one graph at a time, or `apply` to see the whole model at once.

    After your pass, the example input runs once more, so that `op.shape` is right even if the pass only cut a weight.
    A pass that changes no node's shape, and creates no module in train mode, can spare that run: declare it as
    `class Mine(Pass, tends_shapes=True)`. A subclass does not inherit that declaration.
    """

    exact = True
    """Whether the pass keeps the model's outputs, with the quantizers off. Only exact passes are verified."""
    original: Captured | None = None
    """The user's model, once `against` has named it."""
    judges = False
    """Whether the pass compares the student with the user's model, which a pipeline then keeps for it."""
    needs_original = False
    """Whether the pass needs the user's model even after exact passes, which may have changed inner tensors."""
    _tends_shapes: ClassVar[bool] = False

    def __init_subclass__(cls, tends_shapes: bool = False, **settings: Any) -> None:
        """`class Mine(Pass, tends_shapes=True)` promises to keep the shapes of nodes right, and modules in eval mode.

        That spares a run of the model after the pass. The promise is not inherited, since a subclass may edit more.
        """
        super().__init_subclass__(**settings)
        cls._tends_shapes = tends_shapes

    def against(self: AnyPass, model: Captured | None) -> AnyPass:
        """A copy of this pass that compares the student with `model`, the captured float model.

        `Tie`, `Recover`, `Distill` and `Repair` compare with the graph that their pipeline was given. If you call
        passes one by one, and one is inexact, name that graph yourself: `Repair(data).against(graph)(student)`.
        """
        result = copy.copy(self)
        result.original = model
        return result

    def edit(self, graph: Captured, prefix: str) -> None:
        """Change one graph in place. It is called for the model's graph, and for each graph inside an opaque module.

        Args:
            graph: the graph to edit.
            prefix: the path of `graph` in the model, which is empty for the model's own graph.
        """
        raise NotImplementedError

    def apply(self, model: Captured) -> Captured:
        """Change `model` in place, or build another, and return the result."""
        for prefix, graph in regions(model):
            self.edit(graph, prefix)
            graph.recompile()
        return model

    def __call__(self, graph: fx.GraphModule, example_inputs: Any = None) -> Captured:
        """Run on a copy of `graph`. Only a graph that `capture` did not make can need `example_inputs`."""
        with isolated(seed=0):
            with postponing_code():  # The first edit would outdate the code.
                model = adopt(clone(_require_graph(graph)))
            model.eval()
            if example_inputs is not None:
                give_example(model, Call.of(example_inputs))
            result = self.apply(model)
            self.tidy_up_after(result)
            generate_postponed_code(result)
            return result

    def tidy_up_after(self, model: Captured) -> None:
        """Make the mode of the modules and the shapes of the nodes right again, after this pass has run on `model`."""
        if self._tends_shapes:
            annotate_new_nodes(model)
            return
        model.eval()  # A module that the pass has made, such as a Dropout or a BatchNorm, begins in train mode.
        try:
            annotate_again(model)
        except Exception as error:
            if not info_of(model).is_made_up:  # A model may well refuse the invented example of a pickle.
                raise PassError(f"{self} failed: its result does not run on the example: {summary(error)}") from error

    @property
    def name(self) -> str:
        """What messages call the pass."""
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{self.name}()"


class TargetPass(Pass):
    """A pass that a `Target` steers."""

    def __init__(self, target: str | Target = DEFAULT_TARGET) -> None:
        self.target = as_target(target)

    def __repr__(self) -> str:
        return f"{self.name}('{self.target.name}')"


class _Function(Pass):
    """Any callable that edits a GraphModule or returns a new one, or a class of torch.fx's that interprets one."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function) or (isinstance(function, type) and not issubclass(function, fx.Interpreter)):
            raise ConfigError(f"{function!r} is not a pass: give an instance of Pass, or a function of a GraphModule")
        self.function = function
        self.exact = getattr(function, "exact", True)

    def apply(self, model: Captured) -> Captured:
        result = self._call(model)
        result = getattr(result, "graph_module", result)  # torch.fx's own passes return a PassResult.
        # An analysis such as `ShapeProp.propagate` returns the model's output.
        is_output = isinstance(result, (Tensor, tuple, list, Mapping)) and tensors_in(result)
        if result is None or is_output:
            result = model
        if result is not model:
            result = adopt(result).eval()  # fx makes the containers of a new graph in train mode.
            hand_over_generate(model, result)
        if result.example is None and model.example is not None:
            result.set_example(model.example, model.batch_axes)
        info_of(result).inherit(info_of(model))
        for _, graph in regions(result):
            graph.recompile()
        return result

    def _call(self, model: Captured) -> Any:
        result = self.function(model)
        if isinstance(result, fx.Transformer):
            return result.transform()
        if not isinstance(result, fx.Interpreter):
            return result
        if model.example is None:
            raise ConfigError(f"{self} runs the graph, and so needs an example: call pipeline(graph, example_inputs)")
        with preserved(model.modules()):
            result.run(*bind(model, model.example.copy()).values())
        return None

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def __repr__(self) -> str:
        return self.name


class _WithoutSlices(_Function):
    """A pass of torch's that hashes the arguments of each node, and so must see no `slice` among them."""

    def _call(self, model: Captured) -> Any:
        slices_to_nodes(model.graph)
        result = super()._call(model)
        nodes_to_slices(result.graph_module.graph)
        return result


def as_pass(step: Any) -> Pass:
    if isinstance(step, Pass):
        return step
    return _WithoutSlices(step) if isinstance(step, CSEPass) else _Function(step)
