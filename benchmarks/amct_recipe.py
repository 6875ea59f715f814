"""A reimplementation of AMCT's distillation recipe from its description. It is not Huawei's code, which was not run."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn

from fxquant import amct

GROUP_TYPES = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Softmax)


class QatLayer(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.is_calibrated, self.is_final = layer, False, False
        self.acts_clip_min, self.acts_clip_max = nn.Parameter(torch.tensor(-1.0)), nn.Parameter(torch.tensor(1.0))
        self.previous = (-1.0, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_final:  # every forward overwrites the weight, and mends clips that crossed zero
            self.layer.weight.data = amct.arq(self.layer.weight.data, channel_wise=isinstance(self.layer, nn.Conv2d))[0]
            low, high = (self.acts_clip_min.item(), self.acts_clip_max.item()) if self.is_calibrated else amct.ifmr(x)
            self.previous = (self.previous[0] if low > 0 else low, self.previous[1] if high < 0 else high)
            self.acts_clip_min.data.fill_(self.previous[0])
            self.acts_clip_max.data.fill_(self.previous[1])
        if self.is_calibrated:
            x = amct.ulq_activations(x, self.acts_clip_min, self.acts_clip_max)
        self.is_calibrated = True
        return self.layer(x)


class _Reached(Exception):
    pass


@torch.no_grad()
def _input_of(model: nn.Module, name: str, x: Tensor) -> Tensor:
    seen = []

    def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
        seen.append(inputs[0])
        raise _Reached

    with model.get_submodule(name).register_forward_pre_hook(stop), suppress(_Reached):
        model(x)
    return seen[0]


def distill(teacher: nn.Module, groups: list[list[str]], loader: list[Tensor]) -> nn.Module:
    """With the default arguments: one batch to calibrate, and one epoch of AdamW for each group."""
    student = copy.deepcopy(teacher)
    for group in groups:
        student.set_submodule(group[0], QatLayer(student.get_submodule(group[0])))
    with torch.no_grad():
        student(loader[0])
    for group in groups:
        names = [name for name in group if type(teacher.get_submodule(name)) in GROUP_TYPES]
        theirs, ours = (nn.Sequential(*map(model.get_submodule, names)) for model in (teacher, student))
        clips = [p for name, p in ours.named_parameters() if "acts_clip" in name]
        others = [p for name, p in ours.named_parameters() if "acts_clip" not in name]
        optimizer = torch.optim.AdamW([{"params": others, "lr": 1e-3}, {"params": clips, "lr": 0.1}])
        for batch in loader:
            exact, own = (_input_of(model, names[0], batch) for model in (teacher, student))
            is_lost = (exact - own).square().mean() > 0.5 * min(exact.square().mean(), own.square().mean())
            with torch.no_grad():
                target = theirs(exact)
            optimizer.zero_grad()
            nn.functional.mse_loss(ours(exact if is_lost else own), target).backward()
            optimizer.step()
    with torch.no_grad():
        student(loader[0][:1])
    for group in groups:
        student.get_submodule(group[0]).is_final = True
    return student
