"""The order of work in a distillation, and the checks that it never ends worse than it began."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.distillation.augment import augmented, holds_images
from fxquant.distillation.blocks import after_layers, chosen_blocks, find_blocks, is_model_layer
from fxquant.distillation.cache import Cache, Shelf
from fxquant.distillation.data import Batches
from fxquant.distillation.journal import Journal
from fxquant.distillation.losses import output_error, squared_error, summed
from fxquant.distillation.pair import Pair, Run
from fxquant.distillation.plan import Plan
from fxquant.distillation.streams import FixedWeights, calls_by_graph, progress, stateless
from fxquant.distillation.trainer import Snapshot, Trainer
from fxquant.errors import DataError
from fxquant.graph import analysis
from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import fingerprint
from fxquant.nn import Quantizer

_JUDGED_BATCHES = 4
_AUGMENTED_COPIES = 2


def distill_in_place(student: Captured, teacher: Captured, data: Batches, plan: Plan) -> None:
    """`teacher` has the student's graph, with its quantizers off."""
    chosen = chosen_blocks(student, plan.blocks)
    paths = {graph: prefix for prefix, graph in regions(teacher)}
    journal = Journal(plan.checkpoint, data.team, lambda: _settings(student, data, plan, chosen))
    with closing(Cache(plan.memory)) as cache, torch.no_grad(), stateless(student), stateless(teacher):
        for number, (graph, calls) in enumerate(calls_by_graph(teacher, data, cache).items()):
            pair = Pair(fetch(student, paths[graph]), graph, cache, journal)
            if data.team.total(len(calls)) and pair.layer_calls:
                job = _Job(f"graph{number}", pair, calls, plan)
                job.fast() if plan.effort == "fast" else job.thorough(chosen)
        data.team.follow_first(
            *(x for module in _quantizers(student) for x in (*module.parameters(), *module.buffers()))
        )


def _settings(student: Captured, data: Batches, plan: Plan, chosen: dict[fx.Node, int]) -> dict[str, Any]:
    loss = plan.loss and getattr(plan.loss, "__qualname__", None)
    return {
        "student": fingerprint([*student.parameters(), *student.buffers()]),
        "graph": [str(op) for _, graph in regions(student) for op in ops(graph)],
        "precisions": [str(quantizer.grid) for quantizer in _quantizers(student)],
        "data": data.team.gather(fingerprint(data.calls(student))),
        "effort": plan.effort,
        "blocks": [[node.name, number] for node, number in chosen.items()],
        "loss": loss or repr(plan.loss).partition(" at 0x")[0],
        "steps": plan.steps,
    }


def _quantizers(student: Captured) -> list[Quantizer]:
    return [module for module in student.modules() if isinstance(module, Quantizer)]


class _Job:
    """The distillation of one graph on the calls that it receives."""

    def __init__(self, name: str, pair: Pair, calls: Shelf, plan: Plan) -> None:
        self.name, self.pair, self.calls, self.plan = name, pair, calls, plan
        self.student, self.teacher, self.journal, self.team = (
            pair.student,
            pair.teacher,
            pair.journal,
            pair.journal.team,
        )
        self.everything = range(len(calls))
        self.layers = [op for op in ops(self.student) if is_model_layer(op)]

    def fast(self) -> None:
        count = self.team.total(len(self.calls))
        stride = math.ceil(count / (_JUDGED_BATCHES if count >= 32 else 2))
        before, error = Snapshot(_quantizers(self.student)), self._error(self.everything[::stride])
        self._solve("fast", self.layers, self.everything)
        if not self._error(self.everything[::stride]) <= error:
            before.restore()

    def thorough(self, chosen: dict[fx.Node, int]) -> None:
        counts = self.team.gather(len(self.calls))
        if sum(counts) < 2 and not self.plan.only_blocks:
            raise DataError("effort='thorough' holds data out, so it needs at least two samples or batches")
        first = sum(counts[: self.team.rank])
        held_out = [index for index in self.everything if (first + index) % 8 == min(sum(counts) // 16, 7)]
        training = [index for index in self.everything if index not in held_out or sum(counts) == 1]
        start, rival = Snapshot([self.student]), self._error(held_out)
        if self.plan.only_blocks:
            self._solve("shared", [op for op in self._shared() if op.node in chosen], training)
        else:
            # The closed form on all the data has seen the held-out batches; the fair rival is the one that has not.
            self._solve("rival", self.layers, training)
            rival = min(rival, self._error(held_out))
        pool = self._pool(training)
        trainer = Trainer([*training, *range(len(self.calls), len(pool))], held_out, self.plan, self.team)
        outputs = self._blocks(chosen, self.pair.inputs(pool), trainer)
        if not self.plan.only_blocks:
            self._end_to_end(pool, outputs, trainer)
        outputs.clear()
        pool.clear()
        if not self._error(held_out) < rival:
            start.restore()
            if not self.plan.only_blocks:
                self.fast()

    def _shared(self) -> list[Op]:
        return [op for op in self.layers if self.pair.layer_calls[op.module] > 1]

    def _solve(self, stage: str, layers: list[Op], used: Sequence[int]) -> None:
        if layers:
            shelf = self.pair.inputs(self.calls)
            self.pair.solve(f"{self.name}-{stage}", ops(self.student), layers, shelf, used)
            shelf.clear()

    def _pool(self, training: Sequence[int]) -> Shelf:
        """The calls, and then variations of those that are trained on."""
        pool = Shelf(self.pair.cache, self.calls)
        reads_images = "stands_for" not in self.student.meta and len(self.layers[0].module.geometry.kernel) == 2
        with self.journal.seeded(f"{self.name}-pool"):
            for _ in range(_AUGMENTED_COPIES if reads_images and not self.plan.only_blocks else 0):
                for call in filter(holds_images, (self.calls[index] for index in training)):
                    pool.append(augmented(call))
        return pool

    def _blocks(self, chosen: dict[fx.Node, int], shelf: Shelf, trainer: Trainer) -> Shelf:
        """Solve and train each block in turn. Returns the teacher's outputs."""
        for number, block in enumerate(progress(find_blocks(self.student, chosen), "distilling blocks")):
            own = [op for op in block if self.pair.layer_calls[op.module] <= 1]  # a shared layer serves others too
            if not self.plan.only_blocks or any(op.node in chosen for op in block):
                stage = f"{self.name}-block{number}"
                self.pair.solve(stage, block, filter(is_model_layer, own), shelf, trainer.training)
                self._train_block(stage, block, own, shelf, trainer)
            shelf = self.pair.advance(block, shelf.drain())
        return Shelf(self.pair.cache, (theirs[self.student.graph.output_node().name] for _, theirs in shelf.drain()))

    def _train_block(self, stage: str, block: list[Op], own: list[Op], shelf: Shelf, trainer: Trainer) -> None:
        names, run, modules = [node.name for node in sorted(after_layers(block))], Run(block), _modules(own)

        def results(graph: Captured, values: analysis.Values, step: FixedWeights) -> list[Any]:
            after = run(graph, values, step)
            return [after[name] for name in names if name in after]

        def work() -> None:
            fixed = FixedWeights()
            targets = Shelf(self.pair.cache, (results(self.teacher, theirs, fixed) for _, theirs in shelf))

            def loss_on(index: int, step: FixedWeights) -> Tensor:
                return summed(
                    self.plan.loss or squared_error, results(self.student, shelf[index][0], step), targets[index]
                )

            trainer.train(modules, loss_on, self.plan.steps, rounding=True)
            targets.clear()

        self.journal.stage(f"{stage}-trained", modules, work)

    def _end_to_end(self, pool: Shelf, outputs: Shelf, trainer: Trainer) -> None:
        def loss_on(index: int, step: FixedWeights) -> Tensor:
            ours = analysis.run(self.student, pool[index].copy(), step=step)
            return summed(self.plan.loss or squared_error, ours, outputs[index])

        modules = _modules(ops(self.student))
        self.journal.stage(
            f"{self.name}-whole", modules, lambda: trainer.train(modules, loss_on, self.plan.steps, False)
        )

    def _error(self, indices: Iterable[int]) -> float:
        calls = (self.calls[index] for index in indices)
        ours, theirs = FixedWeights().running(self.student), FixedWeights().running(self.teacher)
        return self.team.total(output_error(ours, theirs, calls, self.plan.loss))


def _modules(found: Iterable[Op]) -> list[torch.nn.Module]:
    return list(dict.fromkeys(op.module for op in found if op.module is not None))
