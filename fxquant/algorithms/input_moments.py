"""The moments of Linears that read one tensor, from statistics of that tensor alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from fxquant.algorithms.moments import Moments
from fxquant.algorithms.positions import Sampling
from fxquant.graph.layers import Geometry, widened


class InputMoments:
    """The joint moments of the student's tensor `x` and of `d`, which is the teacher's tensor less `x`.

    A Linear's errors are `d @ weight.T`. So one covariance of twice the width serves every Linear that reads the
    tensor, however many rows they have. Without a teacher there is no `d`, and all errors are zero.
    """

    def __init__(self, like: Tensor, with_teacher: bool, sampling: Sampling) -> None:
        """`like` is the weight of one of the Linears."""
        self._width, self._with_teacher = like.shape[-1], with_teacher
        size = 2 * self._width if with_teacher else self._width
        self._joint = Moments(Geometry(size, 0), like.new_zeros(1, 0, size), like.new_zeros(1, 0), "covariance", size)
        self._joint.sampling = sampling

    def add(self, x: Tensor, teacher_input: Tensor | None, most: int) -> None:
        """As `Moments.add`, but with the teacher's input in place of its output."""
        if self._with_teacher:
            x = widened(x)
            if teacher_input is None or teacher_input.shape != x.shape:
                teacher_input = x
            x = torch.cat([x, teacher_input - x], -1)
        self._joint.add(x, None, most)

    def finish(self, add_up: Callable[..., None]) -> None:
        self._joint.finish(add_up)

    def fill(self, moments: Moments, weight: Tensor) -> None:
        """Make a Linear's empty `moments` what they would be if they had been given the patches, and were finished."""
        joint, x, d = self._joint, slice(self._width), slice(self._width, None)
        moments.count = joint.count
        moments.input_mean = joint.input_mean[:, :, x].clone()
        moments.variances = joint.variances[:, :, x].clone()
        for columns, block in moments.blocks:
            block.copy_(joint.covariance[:, columns, columns])
        if not self._with_teacher:
            moments.error_mean, moments.error_variances = weight.new_zeros(2, 1, 1, weight.shape[1])
            return
        moments.error_mean = joint.input_mean[:, :, d] @ weight.mT
        parts = [(rows @ joint.covariance[:, d, d]).mul_(rows).sum(2) for rows in weight.split(self._width, 1)]
        moments.error_variances = torch.cat(parts, 1)[:, None].clamp_(min=0)
        if len(moments.blocks) == 1:
            moments.with_errors.baddbmm_(joint.covariance[:, x, d], weight.mT)
