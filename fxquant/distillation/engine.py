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
from fxquant.distillation.losses import error_at_own_gain, output_error, output_loss, summed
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


def distill_in_place(student: Captured, teacher: Captured, data: Batches, plan: Plan) -> None:
    """`teacher` has the student's graph, with its quantizers off."""
    chosen = chosen_blocks(student, plan.blocks)
    journal = Journal(plan.checkpoint, data.team, lambda: _settings(student, data, plan, chosen))
    with closing(Cache(plan.memory)) as cache, torch.no_grad(), stateless(student), stateless(teacher):
        for number, (path, graph, calls) in enumerate(calls_by_graph(teacher, data, cache)):
            pair = Pair(fetch(student, path), graph, cache, journal)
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
        # The closed form on all the data would have seen the held-out batches; this one is a fair rival.
        self._solve("start", [op for op in self.layers if op.node in chosen or not self.plan.only_blocks], training)
        error = self._error(held_out)
        if self.plan.only_blocks and not error < rival:
            start.restore()
        solved, rival = Snapshot([self.student]), min(rival, error)
        pool = self._pool(training)
        trainer = Trainer([*training, *range(len(self.calls), len(pool))], held_out, self.plan, self.team)
        outputs = self._blocks(chosen, pool, trainer)
        if not self.plan.only_blocks:
            self._end_to_end(pool, outputs, trainer)
        outputs.clear()
        pool.clear()
        if not self._error(held_out) < rival:
            if self.plan.only_blocks:
                solved.restore()
            else:
                start.restore()
                self.fast()

    def _solve(self, stage: str, layers: list[Op], used: Sequence[int]) -> None:
        bound = (analysis.bind(self.student, self.calls[index]) for index in used)
        self.pair.solve(f"{self.name}-{stage}", ops(self.student), layers, ((values, values) for values in bound))

    def _pool(self, training: Sequence[int]) -> Shelf:
        """The calls, and then a variation of each one that is trained on."""
        pool = Shelf(self.pair.cache, self.calls)
        reads_images = "stands_for" not in self.student.meta and len(self.layers[0].module.geometry.kernel) == 2
        if reads_images and not self.plan.only_blocks:
            with self.journal.seeded(f"{self.name}-pool"):
                for call in filter(holds_images, (self.calls[index] for index in training)):
                    pool.append(augmented(call))
        return pool

    def _blocks(self, chosen: dict[fx.Node, int], pool: Shelf, trainer: Trainer) -> Shelf:
        """Train each block in turn on what the blocks before it give. Returns the teacher's outputs."""
        ours, theirs = (Shelf(self.pair.cache, (analysis.bind(self.student, call) for call in pool)) for _ in range(2))
        for number, block in enumerate(progress(find_blocks(self.student, chosen), "distilling blocks")):
            run, stage = Run(block), f"{self.name}-block{number}"
            if number and not self.plan.only_blocks:  # training has changed what this block receives
                own = [op for op in block if self.pair.layer_calls[op.module] == 1]
                real = (index for index in trainer.training if index < len(self.calls))
                self.pair.solve(stage, block, own, ((ours[index], theirs[index]) for index in real))
            theirs = Shelf(self.pair.cache, run.on_each(self.teacher, theirs.drain()))
            if not self.plan.only_blocks or any(op.node in chosen for op in block):
                self._train_block(f"{stage}-trained", block, ours, theirs, trainer)
            ours = Shelf(self.pair.cache, run.on_each(self.student, ours.drain()))
        ours.clear()
        return Shelf(self.pair.cache, (values[self.student.graph.output_node().name] for values in theirs.drain()))

    def _train_block(self, stage: str, block: list[Op], inputs: Shelf, targets: Shelf, trainer: Trainer) -> None:
        names, run = [node.name for node in sorted(after_layers(block))], Run(block)
        modules = _modules(op for op in block if self.pair.layer_calls[op.module] <= 1)  # a shared one serves others
        loss = self.plan.loss or (output_loss if block[-1].node.op == "output" else error_at_own_gain)

        def loss_on(index: int, step: FixedWeights) -> Tensor:
            sides = run(self.student, inputs[index], step), targets[index]
            return summed(loss, *([values[name] for name in names if name in values] for values in sides))

        self.journal.stage(stage, modules, lambda: trainer.train(modules, loss_on, self.plan.steps, rounding=True))

    def _end_to_end(self, pool: Shelf, outputs: Shelf, trainer: Trainer) -> None:
        def loss_on(index: int, step: FixedWeights) -> Tensor:
            ours = analysis.run(self.student, pool[index].copy(), step=step)
            return summed(self.plan.loss or output_loss, ours, outputs[index])

        modules, steps = _modules(ops(self.student)), math.ceil(self.plan.steps / 4)
        self.journal.stage(
            f"{self.name}-whole", modules, lambda: trainer.train(modules, loss_on, steps, rounding=False)
        )

    def _error(self, indices: Iterable[int]) -> float:
        calls = (self.calls[index] for index in indices)
        ours, theirs = FixedWeights().running(self.student), FixedWeights().running(self.teacher)
        return self.team.total(output_error(ours, theirs, calls, self.plan.loss))


def _modules(found: Iterable[Op]) -> list[torch.nn.Module]:
    return list(dict.fromkeys(op.module for op in found if op.module is not None))
