import torch
import torch.nn.functional as F
from torch import nn

import fxquant as fq
from fxquant.nn import ChannelScale, quantizers_off
from fxquant.passes import Equalize


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def test_large_inputs_are_divided_so_that_their_weights_round_finely():
    torch.manual_seed(0)
    model, x = Gated().eval(), torch.randn(32, 16, 64)
    x[..., ::32] *= 30
    recipe = fq.recipe(x, "w4g32", overrides={"*": "w4g32"}, solver="nearest", min_snr_db=None)
    balanced, plain = (each(fq.capture(model, x[:2])) for each in (recipe, recipe.without(Equalize)))
    with torch.no_grad():
        assert (balanced(x) - model(x)).norm() < 0.8 * (plain(x) - model(x)).norm()
        with quantizers_off(balanced):
            torch.testing.assert_close(balanced(x), model(x), rtol=1e-3, atol=1e-3)
    # `up` holds the factors of `down`, so only the model's input needs a product.
    assert sum(isinstance(module, ChannelScale) for module in balanced.modules()) == 1
    assert (balanced.up.output_factors != 1).any()
    assert torch.equal(balanced.up.output_factors, balanced.down.input_factors)
