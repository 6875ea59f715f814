"""How each stored student was made.

From `tests/`, `python -m stored.students FOLDER [ARCHITECTURE ...]` writes those that the folder lacks.
"""

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, small_resnet, unit
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxquant as fq
from fxquant import amct
from fxquant.formats import Format, IntFormat, Precision, round_through
from fxquant.graph.calls import Call
from fxquant.graph.trees import tensors_in
from fxquant.patterns import op, rule
from stored import architectures

SAMPLES = 8


def images(count, seed):
    draw = np.random.RandomState(seed).randn  # its stream is frozen
    return torch.tensor(draw(count, 3, 16, 16) + draw(count, 3, 1, 1), dtype=torch.float32)


def image_list(count, seed):
    return (list(images(count, seed).sigmoid()),)


def tokens(count, seed):
    draw = np.random.RandomState(seed).randint
    mask = torch.arange(6) < torch.tensor(draw(3, 7, (count, 1)))
    return {"input_ids": torch.tensor(draw(1, 50, (count, 6))) * mask, "attention_mask": mask.long()}


def with_defaults(**options):
    return lambda model, example, data: fq.quantize(model, example, data, **options)


@dataclass
class Case:
    build: Callable
    make: Callable = field(default_factory=with_defaults)
    inputs: Callable = images
    needs: dict = field(default_factory=dict)
    """What `load` is given besides the model."""

    def answers(self, student):
        """A row for each sample, which is run alone so that it takes its own branch.

        The row ends in a projection of all layers' outputs, since a pool can hide a small error from the model's own.
        """
        rows, projections = [], []

        def project(_, __, y):
            projections.append(y.flatten() @ torch.arange(y.numel()).sin() / y.numel() ** 0.5)

        with ExitStack() as stack:
            for layer in own_layers(student):
                stack.enter_context(layer.register_forward_hook(project))
            for index in range(SAMPLES):
                projections.clear()
                outputs = tensors_in(Call.of(self.inputs(1, 100 + index)).dry_run(student))
                rows.append(torch.cat([*(y.flatten().float() for y in outputs), sum(projections)[None]]))
        return torch.stack(rows)


def own_layers(student):
    return [module for module in student.modules() if isinstance(module, fq.nn.QuantLayer) and module.is_from_model]


def pooled(*layers, channels=8):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 10))


def gated():
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(8, 8, 1), nn.Sigmoid())
    excite = Net(lambda self, x: x * self.gate(x), gate=gate)
    return pooled(unit(3, 8, nn.Hardswish), unit(8, 8, nn.ReLU6, groups=8), unit(8, 8, nn.SiLU), excite, conv(8, 8, 1))


def by_amct(definition, target):
    def make(model, example, data):
        with tempfile.TemporaryDirectory() as folder:
            config, source = Path(folder, "config.json"), Path(folder, "simple.cfg")
            source.write_text(definition)
            amct.create_distill_config(config, model, example, source)
            return amct.distill(model, amct.create_distill_model(config, model, example, target), config, data)

    return make


AMCT_DEFINITION = """
quant_skip_layers: "1.b.0"
distill_override_layers {
  layer_name: "1.a.0"
  distill_data_quant_config {
    ulq_quantize { dst_type: INT4 clip_max_min { clip_max: 4 clip_min: -1 } fixed_min: true }
  }
  distill_weight_quant_config { ulq_distill { dst_type: INT4 channel_wise: false } }
}
"""


def trained(student, data):
    optimizer = torch.optim.Adam(student.train().parameters(), 1e-2)
    for x in data:
        optimizer.zero_grad()
        student(x).square().mean().backward()
        optimizer.step()
    return student.eval()


def with_delayed_scaling(model, example, data):
    return trained(
        fq.passes.UseDelayedScaling(history=4, margin=1)(fq.quantize(model, example, data, "fp8_e4m3")), data
    )


class Gain(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return x * self.value


class Squash(fq.Leaf):
    def __init__(self, bound):
        super().__init__()
        self.bound = nn.Parameter(torch.tensor(bound))

    def forward(self, x):
        return x.clamp(-self.bound, self.bound)


@rule(fq.patterns.conv("layer") >> op(Gain)("gain"))
def absorb_gain(layer, gain):
    for parameter in layer.module.parameters():
        parameter.data *= gain.module.value
    return layer.module


@rule(op(nn.Tanh), exact=False)
def harden():
    return Squash(0.9)


def halve_output(graph):
    output = graph.graph.output_node()
    with graph.graph.inserting_before(output):
        output.args = (graph.graph.call_function(torch.mul, (output.args[0], 0.5)),)


halve_output.exact = False


def with_own_pass(model, example, data):
    pipeline = fq.recipe(data)
    pipeline.passes.insert(1, halve_output)
    return pipeline(fq.capture(model, example))


class EvenNumbers(Format):
    name, bits, highest, storage = "even", 4, 14, torch.int8

    def nearest(self, x):
        return (x / 2).round() * 2


EVEN = Precision(EvenNumbers(), IntFormat(8, signed=False))
OWN_TARGET = fq.Target("own", quantizes_conv_outputs=True, integer_ops=frozenset({"add"}), pair_limit=100)


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark = unit(3, 8), conv(3, 8)

    def forward(self, x):
        return self.bright(x) if x.mean() > 0 else self.dark(x)


def on_both_sides(model, example, data):
    return fq.quantize(model, example, [x for batch in data for x in (batch + 1, batch - 1)])


class Scores(NamedTuple):
    logits: torch.Tensor
    features: list


class Watched(nn.Module):
    """Functional layers, hooks of both kinds, a class for its result, and dropout that reads the mode."""

    def __init__(self):
        super().__init__()
        self.body, self.weight = unit(3, 8), nn.Parameter(torch.randn(10, 8))
        self.body.register_forward_hook(lambda *_: None)
        self.body[0].register_forward_pre_hook(lambda _, args: (args[0].tanh(),))

    def forward(self, x):
        features = F.relu6(self.body(x) + torch.arange(x.shape[3]) / 8).mean((2, 3))
        return Scores(F.linear(F.dropout(features, 0.1, self.training), self.weight), [features])


def frozen_backbone():
    return Net(lambda self, x: self.head(torch.no_grad()(self.body)(x)), body=small_resnet(), head=nn.Linear(10, 4))


FEATURES = {
    "amct": Case(small_resnet, by_amct(AMCT_DEFINITION, "ascend")),
    "amct_onnxruntime": Case(gated, by_amct("", "onnxruntime")),
    "delayed_scaling": Case(small_resnet, with_delayed_scaling),
    "trained": Case(gated, lambda model, example, data: trained(fq.quantize(model, example, data, "w4a8"), data)),
    "thorough": Case(small_resnet, with_defaults(precision="w3a4", effort="thorough")),
    "mixed": Case(gated, with_defaults(overrides={"1": "w3a6", "2": "w8a16", "4": "float", "7": "hif8"})),
    "openvino": Case(gated, with_defaults(target="openvino", precision="w4a8")),
    "openvino_multiplier": Case(lambda: pooled(unit(3, 4), unit(4, 8, groups=4)), with_defaults(target="openvino")),
    "own_rules": Case(
        lambda: pooled(conv(3, 8), Gain(0.5), nn.Tanh(), conv(8, 8), nn.ReLU(), Gain(2.0)),
        with_defaults(rules=[absorb_gain, harden]),
        needs={"rules": [absorb_gain, harden]},
    ),
    "own_pass": Case(small_resnet, with_own_pass, needs={"extensions": [halve_output]}),
    "own_format": Case(
        small_resnet, with_defaults(precision=EVEN, target=OWN_TARGET), needs={"extensions": [EVEN.weights]}
    ),
    "opaque_child": Case(lambda: pooled(Switch(), unit(8, 8)), on_both_sides),
    "opaque_model": Case(frozen_backbone),
    "hooks": Case(Watched),
}
ARCHITECTURES = {
    name: Case(build, inputs=inputs)
    for builders, inputs in [
        (architectures.ON_IMAGES, images),
        (architectures.ON_LISTS, image_list),
        (architectures.ON_TOKENS, tokens),
    ]
    for name, build in builders.items()
}
INT8 = fq.Scheme(IntFormat(8, signed=True), symmetric=True, power_of_two=True)
TABLE = {
    **dict.fromkeys(("conv", "linear"), fq.Kernel(INT8, INT8, pair_limit=128)),
    "mul": fq.Kernel(INT8),
    "adaptive_avg_pool": fq.Kernel(INT8, output="same"),
    "sigmoid": fq.Kernel(INT8, output=fq.FixedRange(2**-7)),
}
BY_CHANNEL = Precision(fq.Scheme(IntFormat(8, signed=False)), fq.Scheme(IntFormat(8, signed=True), "channel"))
SINCE_FORMAT_3 = {
    "table": Case(
        gated, with_defaults(target=fq.Target("npu", fq.targets.GATE_RULES, kernels=TABLE, allows_float=False))
    ),
    "schemes": Case(small_resnet, with_defaults(overrides={"1.a": "w4g4", "1.b": "w8a8-dynamic", "3": BY_CHANNEL})),
    "repaired": Case(gated, with_defaults(min_snr_db=35)),
    "litert": Case(lambda: pooled(unit(3, 8, nn.SiLU), nn.GroupNorm(2, 8)), with_defaults(target="litert")),
    "embedding": Case(
        lambda: nn.Sequential(nn.Embedding(256, 16), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4)),
        with_defaults(precision="w8a8-dynamic"),
        lambda count, seed: tokens(count, seed)["input_ids"],
    ),
}


def tied_tagger():
    layers = {"words": nn.Embedding(2048, 32), "kinds": nn.Embedding(256, 32), "head": nn.Linear(32, 2048)}
    layers |= {"lstm": nn.LSTM(32, 16, batch_first=True, bidirectional=True), "gru": nn.GRU(32, 32, batch_first=True)}
    layers["head"].weight = layers["words"].weight
    return Net(lambda self, x: self.head(self.gru(self.lstm(self.words(x) + self.kinds(x))[0])[0])[..., :8], **layers)


SINCE_FORMAT_4 = {
    "recurrent": Case(
        tied_tagger,
        with_defaults(precision="w8a8-dynamic-token", min_snr_db=None),
        lambda count, seed: tokens(count, seed)["input_ids"],
    )
}


def with_an_offset(model, example, data):
    model[1].bias.data += 300
    return fq.quantize(model, example, data, output_kinds="embedding")


def boxes_and_scores():
    def forward(self, x):
        return torch.cat([self.boxes(y := self.stem(x)).sigmoid() * 320, self.scores(y).sigmoid()], 1)

    return Net(forward, stem=unit(3, 8, stride=4), boxes=conv(8, 4, 1), scores=conv(8, 2, 1))


class Modes(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = unit(3, 4, stride=4)

    def forward(self, x, mode):
        return self.body(x) * (2 if mode == "double" else 1)


SINCE_FORMAT_5 = {
    "offset": Case(lambda: nn.Sequential(unit(3, 8, stride=4), conv(8, 2)), with_an_offset),
    "joined_in_float": Case(boxes_and_scores, with_defaults(target="litert")),
    "text_argument": Case(Modes, inputs=lambda count, seed: (images(count, seed), "double")),
}
SINCE_FORMAT_6 = {
    "renamed_target": Case(
        lambda: unit(3, 4, stride=4), with_defaults(target=replace(fq.targets.TENSORRT, name="orin"))
    )
}


class LearnedStep(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.step = nn.Parameter(start.scale)
        self.register_buffer("zero_point", start.zero_point)
        self.ends = start.lowest, start.highest

    def forward(self, x):
        codes = (x / self.step).clamp(*(end - self.zero_point for end in self.ends))
        return round_through(codes) * self.step

    def scale_and_zero_point(self):
        return self.step, self.zero_point


def checkpointed():
    def forward(self, x):
        return self.head(checkpoint(self.body, self.stem(x), use_reentrant=False))

    return Net(forward, stem=unit(3, 4, stride=2), body=unit(4, 8), head=pooled())


def with_own_quantizers(model, example, data):
    """Its stem is frozen, its body is pruned, and it has trained with live norms."""
    model.stem.requires_grad_(False)
    model.body[0].weight.data[:, ::2] = 0
    weights = fq.Scheme(IntFormat(4, signed=True), "channel", quantizer=LearnedStep)
    own = Precision(weights, fq.Scheme(IntFormat(4, signed=False), quantizer=LearnedStep))
    student = fq.quantize(model, example, data, overrides={"body": own}, min_snr_db=None)
    fq.nn.live_norms(student)
    return trained(student, data)


def drop_hidden_channels(graph):
    first, second = graph.get_submodule("2"), graph.get_submodule("4")
    first.weight.data, first.bias.data = first.weight.data[:12], first.bias.data[:12]
    second.weight.data = second.weight.data[:, :12]


DECODER = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def mixture():
    pytest.importorskip("transformers", "5", "before that release, a mixture has other modules")
    return architectures.hugging_face("MixtralForCausalLM", num_local_experts=3, **DECODER)


def with_adapters():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(architectures.hugging_face("LlamaForCausalLM", **DECODER), config)


def tokens_without_cache(count, seed):
    return tokens(count, seed) | {"use_cache": False}


SINCE_FORMAT_7 = {
    "experts": Case(mixture, with_defaults(precision="w4g16", min_snr_db=None), tokens_without_cache),
    "adapters": Case(with_adapters, with_defaults(precision="w4g16", min_snr_db=None), tokens_without_cache),
    "tied": Case(
        lambda: nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, 16), nn.Tanh(), nn.Linear(16, 4)),
        with_defaults(passes=[drop_hidden_channels], min_snr_db=None),
    ),
    "own_quantizer": Case(checkpointed, with_own_quantizers, needs={"extensions": [LearnedStep]}),
    "blocks": Case(
        lambda: nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, 32), nn.Linear(32, 32), nn.Linear(32, 4)),
        with_defaults(overrides={"2": "nvfp4", "3": "mxfp4", "4": "wnf4"}, min_snr_db=None),
    ),
}


def with_frames_and_labels(model, example, data):
    preprocess = fq.Preprocessing(mean=[0.4, 0.5, 0.6], std=0.1)
    return fq.quantize(model, example, data, preprocess=preprocess, labels=list("abcd"), min_snr_db=None)


SINCE_FORMAT_8 = {
    "frames": Case(lambda: nn.Sequential(nn.Conv2d(3, 4, 16), nn.Flatten()), with_frames_and_labels),
    "attention_on_integers": Case(
        lambda: nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)),
        with_defaults(target="litert", min_snr_db=None),
    ),
}
LATER = SINCE_FORMAT_3 | SINCE_FORMAT_4 | SINCE_FORMAT_5 | SINCE_FORMAT_6 | SINCE_FORMAT_7 | SINCE_FORMAT_8
CASES = FEATURES | ARCHITECTURES | LATER


@torch.no_grad()
def lively(model):
    """Weights that carry the input through to the outputs, and norms that are far from the identity."""
    for name, tensor in model.state_dict().items():
        if name.endswith("weight") and tensor.dim() > 1:
            tensor.normal_(0, 1.3 * tensor[0].numel() ** -0.5)
        elif tensor.dim() == 1 and tensor.is_floating_point():
            tensor.uniform_(*((-0.2, 0.3) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    return model.eval()


def write(folder, names):
    folder.mkdir(exist_ok=True)
    for name, case in ((name, CASES[name]) for name in (*FEATURES, *LATER, *names)):
        if not (path := folder / f"{name}.safetensors").exists():
            torch.manual_seed(0)
            student = case.make(lively(case.build()), case.inputs(2, 0), [case.inputs(4, seed) for seed in range(1, 9)])
            save_file({"answers": case.answers(student)}, path.with_suffix(".answers"))
            fq.save(student, path)


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2:])
