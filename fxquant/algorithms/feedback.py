"""The loop of GPTQ and of coordinate descent: round one input's weights, and pass their error on to later inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxquant.formats import Format
from fxquant.formats.float8 import kernels_for

# Errors travel by matrix products wherever they can. A panel of inputs takes those of all earlier panels in one large
# product, and a strip takes those of its panel in a small one. Only within a strip do they go from input to input.
_PANEL = 128
_STRIP = 16


def round_with_feedback(
    aims: Tensor, weights: Tensor, links: Tensor, grids: tuple[Tensor, ...], partners: Tensor, most: float, grid: Format
) -> tuple[Tensor, Tensor]:
    """Round one input after the other, and return the codes and the errors `weights - codes * scales`.

    Input j rounds `aims[:, j] + links[:, :j, j] @ errors[:, :j]`.

    Args:
        aims: `[groups, K, rows]`, as are the `weights`.
        grids: the scales, the lowest codes and the highest codes, which broadcast over the weights.
        partners: for each input, another whose code must add up with its own to at most `most`, or K for none.
    """
    if _has_kernel(aims, grid):
        return kernels_for("cuda").round_with_feedback(aims, weights, links, grids, partners, most)
    width = aims.shape[1]
    # Each input's aims turn into its codes, and its weights into their errors.
    codes, errors = (x.clone(memory_format=torch.contiguous_format) for x in (aims, weights))
    codes_by_input, errors_by_input = _by_input(codes, width), _by_input(errors, width)
    scales, lows, highs = (_by_input(x, width) for x in grids)
    partner_of = partners.tolist()

    def take_errors(earlier: slice, later: slice) -> None:
        if earlier.stop > earlier.start:
            codes[:, later].baddbmm_(links[:, earlier, later].mT, errors[:, earlier])

    for start in range(0, width, _STRIP):
        panel_start = start - start % _PANEL
        strip = slice(start, start + _STRIP)
        if start == panel_start:
            take_errors(slice(0, start), slice(start, start + _PANEL))
        take_errors(slice(panel_start, start), strip)
        strip_codes = codes[:, strip]
        onward_links = links[:, strip, strip].triu(1)[..., None]  # The zeros leave finished codes as they are.
        for index, link in enumerate(onward_links.unbind(1), start):
            steps = codes_by_input[index].div_(scales[index])
            if partner_of[index] < index:  # The other code of the pair is fixed already.
                other = codes_by_input[partner_of[index]]
                steps.add_(other).clamp_(-most, most).sub_(other)
            code = grid.nearest(steps.clamp_(lows[index], highs[index]))
            if code is not steps:
                steps.copy_(code)
            strip_codes.addcmul_(link, errors_by_input[index].addcmul_(code, scales[index], value=-1))
    return codes, errors


def _by_input(x: Tensor, width: int) -> Sequence[Tensor]:
    """`[groups, 1, rows]` for each input. These are views if `x` is contiguous."""
    x = x.contiguous()
    return [x] * width if x.shape[1] == 1 else x[:, :, None].unbind(1)


def _has_kernel(aims: Tensor, grid: Format) -> bool:
    """On a GPU, a loop over the inputs would spend its time on launches."""
    is_float32_on_gpu = aims.is_cuda and aims.dtype == torch.float32
    return is_float32_on_gpu and grid.is_uniform and kernels_for("cuda") is not None
