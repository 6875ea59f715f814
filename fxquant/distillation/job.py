"""The distillation of one graph, and the steps that a schedule is made of."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from torch import Tensor, fx, nn

from fxquant.algorithms import Annealing, WeightSolver
from fxquant.algorithms.metrics import Loss, error_at_own_gain, summed
from fxquant.distillation.augment import augmented, holds_images
from fxquant.distillation.blocks import after_layers, find_blocks, is_model_layer
from fxquant.distillation.naming import block_name
from fxquant.distillation.options import DistillOptions
from fxquant.distillation.problem import Budget
from fxquant.distillation.rehearsal import rehearsed
from fxquant.distillation.resume import ResumeFolder
from fxquant.distillation.solving import LAVISH, USUAL, solve_layers
from fxquant.distillation.sources import value_and_slope
from fxquant.distillation.trainer import Task, Trainer
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.nn import QuantLayer, QuantRecurrent
from fxquant.running.cache import Cache, SpillList
from fxquant.running.evaluation import Evaluator
from fxquant.running.heap import trimming
from fxquant.running.outputs import Outputs
from fxquant.running.paired import PairedRun, seeded
from fxquant.running.portions import Sizes
from fxquant.running.progress import progress
from fxquant.running.replay import GraphInputs
from fxquant.running.sweep import Sweep

_NamedTensors = dict[str, Tensor]
_FindBlocks = Callable[[Captured, dict[fx.Node, int]], list[list[Op]]]
_EXACT_BITS = 16  # Weights of this many bits are all but exact, and no solver improves them.


class Block(NamedTuple):
    """Consecutive ops that are trained together."""

    name: str
    start: int
    """The position of its first op in a sweep."""
    ops: list[Op]

    @property
    def end(self) -> int:
        return self.start + len(self.ops)


class Distillation:
    """One graph and the calls that it receives. A batch is known by its index in `calls`.

    A method that takes `calls` takes this graph's own, or a pool that begins with them and goes on with variations.
    """

    def __init__(
        self,
        name: str,
        run: PairedRun,
        inputs: GraphInputs,
        cache: Cache,
        options: DistillOptions,
        resume: ResumeFolder,
        chosen: dict[fx.Node, int],
    ) -> None:
        self.name, self.run, self.cache = name, run, cache
        self.options, self.resume, self.chosen = options, resume, chosen
        self.student = run.student.model
        self.ranks = resume.ranks
        self.outputs = Outputs(self.student, trusts_python=True)

        found = ops(self.student)
        self.layers = [op for op in found if is_model_layer(op)]
        self.solvable = [op for op in found if is_model_layer(op) or _is_rounded_recurrent(op)]
        self.layer_calls = Counter(op.module for op in self.layers)

        self.calls = inputs.teacher_calls
        self.sizes = Sizes(self.student, self.calls)
        self._student_calls = inputs.student_calls or ()
        self.total_batches = int(self.ranks.total(len(self.calls)))
        """The number of batches on all ranks."""
        self.all_batches = range(len(self.calls))
        self.held_out, self.joined = inputs.held_out, inputs.joined
        self.training = sorted(set(self.all_batches) - set(self.held_out))
        if not self.ranks.total(len(self.held_out)) or not self.ranks.total(len(self.training)):
            # Only held-out samples reach this graph, or none do. All its batches must then serve both purposes.
            self.held_out = self.training = list(self.all_batches)

    def sweep(self, calls: SpillList) -> Sweep:
        return Sweep.over(self.run, partial(self._student_call, calls), calls.__getitem__, self.cache)

    def _student_call(self, calls: SpillList, batch: int) -> Call:
        if batch < len(self._student_calls):
            return self._student_calls[batch]
        return calls[batch]

    def student_outputs(self, calls: SpillList, batches: Sequence[int]) -> Iterator[_NamedTensors]:
        evaluator = self.run.student.evaluator(kept=self.outputs.nodes)
        for batch in trimming(batches):
            yield self.outputs.run(self.student, self._student_call(calls, batch), seeded(evaluator, batch))

    def error(self, actual: Iterable[_NamedTensors], expected: Iterable[_NamedTensors]) -> float:
        """The loss of the student's outputs, summed over batches and ranks."""
        pairs = zip(actual, expected, strict=True)
        return self.ranks.total(sum(float(self.outputs.loss(*pair, self.options.loss)) for pair in pairs))

    def error_on(self, calls: SpillList, batches: Sequence[int]) -> Callable[[], float]:
        """A function that gives the student's present error on these batches. The teacher runs only once, now."""
        with closing(self.sweep(calls)) as sweep:
            expected = SpillList(self.cache, sweep.teacher.outputs(batches))
        return lambda: self.error(self.student_outputs(calls, batches), expected)

    def solve(
        self, stage: str, sweep: Sweep, layers: list[Op], batches: Sequence[int], solver: WeightSolver, budget: Budget
    ) -> None:
        """A solver that the user chose takes the place of `solver` and `budget`, and is given every layer."""
        if self.options.solver:
            solver = self.options.solver
            budget = LAVISH if isinstance(solver, Annealing) else USUAL
        else:
            layers = [op for op in layers if _gains_by_solving(op.module)]
        if budget.most:
            batches = self.sizes.portion(batches, budget.most)
        solve_layers(f"{self.name}-{stage}", sweep, layers, batches, solver, budget, self.resume)

    def with_variations(self, pool: SpillList, batches: Sequence[int], times: int) -> list[int]:
        """Add `times` variations of each batch to the pool. Returns the indices of the batches and their variations."""
        augment = self.options.augment
        if not augment:
            return list(batches)
        first_variation = len(pool)
        may_be_images = info_of(self.student).stands_for is None and len(self.layers[0].module.geometry.kernel) == 2
        with self.resume.seeded(f"{self.name}-pool{times}"):
            for batch in batches:
                for _ in range(times):
                    call = pool[batch]
                    if callable(augment):
                        pool.append(Call.of(call.on(augment)))
                    elif may_be_images and holds_images(call):
                        pool.append(augmented(call))
        return [*batches, *range(first_variation, len(pool))]

    def blocks(self, sweep: Sweep, batches: Sequence[int], find: _FindBlocks = find_blocks) -> Iterator[Block]:
        """Each block, once the sweep has taken the batches to its start."""
        start = 0
        for number, block_ops in enumerate(progress(find(self.student, self.chosen), "distilling blocks")):
            block = Block(f"block{number}", start, block_ops)
            for stream in sweep:
                stream.advance(start, batches)
            yield block
            start = block.end

    def name_of(self, block: Block) -> str:
        """The name that the user sees."""
        return block_name([op.name for op in block.ops if is_model_layer(op)], [op.name for op in self.layers])

    def train_block(self, block: Block, sweep: Sweep, trainer: Trainer) -> str | None:
        """Returns the reason if the block stays as it was."""
        segment = analysis.Segment((op.node for op in block.ops), self.outputs.nodes)
        compared = [node.name for node in sorted(after_layers(block.ops))]

        def loss_on(loss: Loss | None, batch: int, evaluator: Evaluator) -> Tensor:
            """Without a `loss`, each of the graph's outputs has the loss of its kind."""
            inputs = sweep.student.one(block.start, batch)
            expected = sweep.teacher.one(block.end, batch)
            actual = segment.run(self.student, inputs, evaluate=seeded(evaluator, batch))
            if loss is None:
                return self.outputs.loss(self.outputs.among(actual), self.outputs.among(expected))
            return summed(loss, _values_of(compared, actual), _values_of(compared, expected))

        loss = self.options.loss
        if loss is None and block.ops[-1].node.op != "output":
            loss = error_at_own_gain

        def starting_losses() -> list[float]:
            evaluator = self.run.student.evaluator()
            with_slope = None if loss is None else partial(value_and_slope, loss)
            batches = [*trainer.training[:1], *trainer.held_out]
            return [float(loss_on(with_slope, batch, evaluator)) for batch in batches]

        sweep.teacher.advance(block.end, {*trainer.training, *trainer.held_out})
        task = Task(self.name_of(block), self._trained_modules(block), loss, loss_on, _before_max_pools(block))
        work, method = partial(trainer.train, task), partial(rehearsed, trainer, task)
        stage = f"{self.name}-{block.name}-trained"
        return self.resume.stage(stage, task.modules.values(), work, starting_losses, method)

    def _trained_modules(self, block: Block) -> dict[str, nn.Module]:
        """A layer that is called more than once serves other blocks too, and so is not trained."""
        return {op.name: op.module for op in block.ops if op.module is not None and self.layer_calls[op.module] <= 1}


def _before_max_pools(block: Block) -> set[nn.Module]:
    """A maximum picks the values that stayed float over the clamped ones, so clamping would seem to cost nothing."""
    quantizers = (op for op in block.ops if op.kind == "quantize")
    return {op.module for op in quantizers if any(reader.kind == "max_pool" for reader in op.readers)}


def _values_of(names: list[str], values: analysis.Values) -> list[Tensor]:
    """The values that have these names and are still alive."""
    return [values[name] for name in names if name in values]


def _is_rounded_recurrent(op: Op) -> bool:
    return isinstance(op.module, QuantRecurrent) and op.module.is_rounded


def _gains_by_solving(layer: QuantLayer | QuantRecurrent) -> bool:
    if isinstance(layer, QuantRecurrent):
        return True
    if layer.precision.weights.bits >= _EXACT_BITS:
        return False
    # A solver would let the output of a filter bank fall below zero, where a log or a root may follow.
    rows, bias = layer.float_rows()
    is_filter_bank = rows.min() >= 0 and not bias.any()
    return not is_filter_bank
