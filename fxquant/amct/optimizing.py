"""AMCT's use of an optimizer that the user brings."""

from functools import partial

from torch import Tensor

from fxquant.distillation.descent import Descent
from fxquant.distillation.trainer import InputMeans, Task, Trainer
from fxquant.running.evaluation import Evaluator


class MasterWeightTrainer(Trainer):
    """The optimizer trains the modules' own parameters, by straight-through gradients of the loss as it is."""

    def fit(self, task: Task, inputs: InputMeans, held_out_loss: float) -> None:
        found = (x for module in task.modules.values() for x in module.parameters() if x.requires_grad)
        parameters = list(dict.fromkeys(found))
        descent = Descent(self.optimizer(parameters), None, parameters, self.ranks)  # type: ignore[arg-type]
        for step, batches in enumerate(self.batches_by_step(inputs.positions)):
            descent.step(partial(self._loss, task, step, batches))

    def _loss(self, task: Task, step: int, batches: list[int]) -> Tensor:
        return self.mean_loss(task, step, batches, Evaluator())
