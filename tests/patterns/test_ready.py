import pytest
import timm.layers
import torch
import torch.nn.functional as F
import torchvision
import transformers
from helpers import Net, count
from timm.layers.activations import HardSigmoid, Swish
from timm.layers.fast_norm import rms_norm
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from timm.models.rexnet import LinearBottleneck
from torch import nn
from torchvision.models import efficientnet, maxvit, mobilenetv2, swin_transformer, vision_transformer
from transformers import activations
from transformers.models.efficientnet.modeling_efficientnet import EfficientNetBlock, EfficientNetSqueezeExciteLayer
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.mobilenet_v2.modeling_mobilenet_v2 import MobileNetV2InvertedResidual
from transformers.models.t5.modeling_t5 import T5DenseGatedActDense, T5LayerNorm

import fxquant as fq
from fxquant import patterns as p
from fxquant.passes import Rewrite
from fxquant.testing import assert_equivalent

IMAGES = torch.linspace(-3, 3, 256).view(2, 8, 4, 4)
TOKENS = torch.linspace(-3, 3, 64).view(2, 4, 8)
IDS = torch.arange(8).view(2, 4)
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 10}


def llama_config(**options):
    return transformers.LlamaConfig(**SIZES, use_cache=False, **options)


def timm_attention(is_fused):
    module = timm.layers.Attention(8, 2)
    module.fused_attn = is_fused
    return module


def gpt2():
    return transformers.GPT2Model(transformers.GPT2Config(**SIZES, use_cache=False, attn_implementation="eager"))


def t5_mlp():
    return T5DenseGatedActDense(transformers.T5Config(d_model=8, d_ff=8, feed_forward_proj="gated-gelu"))


def padded_block():
    return MobileNetV2InvertedResidual(transformers.MobileNetV2Config(), 8, 8, 1)


def strided_block():
    return EfficientNetBlock(transformers.EfficientNetConfig(), 8, 8, 2, 2, 3, 0.1, True, True)


def biased_attention(_, x):
    return x[..., :4].baddbmm(x, x.exp().transpose(1, 2)).softmax(-1).bmm(x)


def mbconv():
    return efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1), 0.1, nn.BatchNorm2d)


def timm_rms_norm():
    return Net(lambda self, x: rms_norm(x, [8], self.weight), weight=nn.Parameter(torch.ones(8)))


# Each row has a pattern, a capture that must be there, a model and its input.
BLOCKS = [
    (p.attention, "fused", lambda: vision_transformer.EncoderBlock(2, 8, 16, 0, 0), TOKENS),
    (p.attention, "softmax", lambda: swin_transformer.ShiftedWindowAttention(4, [2, 2], [1, 1], 2), IMAGES),
    (p.attention, "fused", lambda: timm_attention(True), TOKENS),
    (p.attention, "softmax", lambda: timm_attention(False), TOKENS),
    (p.attention, "softmax", lambda: transformers.LlamaModel(llama_config(attn_implementation="eager")), IDS),
    (p.attention, "fused", lambda: transformers.BertModel(transformers.BertConfig(**SIZES)), IDS),
    (p.attention, "softmax", gpt2, IDS),
    (p.attention, "softmax", lambda: maxvit.RelativePositionalMultiHeadAttention(4, 2, 4), IMAGES),
    (p.attention, "mask", lambda: Net(biased_attention), TOKENS),
    (p.gated_mlp, "up", lambda: timm.layers.SwiGLU(8, 16), TOKENS),
    (p.gated_mlp, "gate_up", lambda: timm.layers.GluMlp(8, 16), TOKENS),
    (p.gated_mlp, "up", lambda: LlamaMLP(llama_config()), TOKENS),
    (p.gated_mlp, "up", t5_mlp, TOKENS),
    (p.squeeze_excite, "gate", lambda: torchvision.ops.SqueezeExcitation(8, 2), IMAGES),
    (p.squeeze_excite, "gate", lambda: timm.layers.SEModule(8), IMAGES),
    (p.squeeze_excite, "gate", lambda: EfficientNetSqueezeExciteLayer(transformers.EfficientNetConfig(), 8, 8), IMAGES),
    (p.squeeze_excite, "gate", lambda: timm.layers.squeeze_excite.SqueezeExciteCl(4), IMAGES),
    (p.squeeze_excite, "gate", lambda: timm.layers.SEModule(8, act_layer=Swish, gate_layer=HardSigmoid), IMAGES),
    (p.inverted_residual, "excite", lambda: LinearBottleneck(8, 4, 1, exp_ratio=2, se_ratio=0.5), IMAGES),
    (p.inverted_residual, "excite", strided_block, IMAGES),
    (p.inverted_residual, "add", mbconv, IMAGES),
    (p.inverted_residual, "project_norm", lambda: mobilenetv2.InvertedResidual(8, 4, 2, 2), IMAGES),
    (p.inverted_residual, "excite", lambda: InvertedResidual(8, 8, exp_ratio=2, se_layer=SqueezeExcite), IMAGES),
    (p.inverted_residual, "add", padded_block, IMAGES),
    (p.written_rms_norm, "weight", timm_rms_norm, TOKENS),
    (p.written_rms_norm, "weight", lambda: LlamaRMSNorm(8), TOKENS),
    (p.written_rms_norm, "weight", lambda: T5LayerNorm(8), TOKENS),
    (p.written_rms_norm, "weight", lambda: GemmaRMSNorm(8), TOKENS),
]


@pytest.mark.parametrize(("pattern", "capture", "build", "x"), BLOCKS, ids=[str(row[0]) for row in BLOCKS])
def test_a_block_is_found_whoever_wrote_it(pattern, capture, build, x):
    graph = fq.capture(build().eval(), x)
    (match,) = fq.find_groups(graph, p.rule(pattern)(lambda: None))
    assert match[capture] is not None
    assert pattern is p.attention or match["x"].kind == "placeholder"


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_python", "gelu_accurate"])
def test_a_written_gelu_can_be_replaced(name):
    model = activations.ACT2FN[name]
    result = Rewrite(p.rule(p.written_gelu)(lambda tanh: nn.GELU("tanh" if tanh else "none")))(
        fq.capture(model, TOKENS)
    )
    assert count(result, nn.GELU) == 1
    assert_equivalent(model, result, TOKENS)


def test_lookalikes_are_not_found():
    def forward(self, x):
        wrong_gelu = 0.5 * x * (1 + torch.erf(x / 2))
        wrong_norm = x * torch.rsqrt(wrong_gelu.pow(2).mean(-1, keepdim=True) + 1e-6)
        y = self.up(F.relu(wrong_norm @ x.transpose(1, 2)) @ x)
        ungated = self.down(y * y.sigmoid())
        return (ungated @ x.transpose(1, 2)).softmax(1) @ x

    graph = fq.capture(Net(forward, up=nn.Linear(8, 8), down=nn.Linear(8, 8)), TOKENS)
    assert not fq.find_groups(graph, [p.written_gelu, p.written_rms_norm, p.attention, p.gated_mlp])


def test_a_replacement_of_attention_gets_query_key_and_value_in_that_order():
    class Fused(fq.Leaf):
        def forward(self, query, key, value):
            return F.scaled_dot_product_attention(query, key, value, scale=1)

    model = Net(lambda _, x: (x.sin() @ x.cos().transpose(1, 2)).softmax(-1) @ x)
    result = Rewrite(p.rule(p.attention)(lambda: Fused()))(fq.capture(model, TOKENS))
    assert count(result, Fused) == 1
    assert_equivalent(model, result, TOKENS)


def test_a_block_with_tensorflows_padding_can_be_replaced():
    class Whole(fq.Leaf):
        def forward(self, x):
            return model(x)

    model = padded_block().eval()
    result = Rewrite(p.rule(p.inverted_residual)(lambda: Whole()))(fq.capture(model, IMAGES))
    assert count(result, Whole) == 1 and not count(result, nn.Conv2d)
    assert_equivalent(model, result, IMAGES)


def test_ready_patterns_compose():
    graph = fq.capture(nn.Sequential(LlamaRMSNorm(8), LlamaMLP(llama_config())), TOKENS)
    (match,) = fq.find_groups(graph, p.written_rms_norm("norm") >> p.gated_mlp)
    assert match["x"].kind == "placeholder" and match["down"].name == "1.down_proj"
