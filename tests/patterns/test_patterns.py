import pytest
import torch
import torch.nn.functional as F
from helpers import Net, batches, conv, count, images, norm, small_resnet, snr, unit
from torch import fx, nn

import fxquant as fq
from fxquant import patterns as p
from fxquant.graph.layers import fold
from fxquant.passes import Normalize, Pipeline, Rewrite
from fxquant.testing import assert_equivalent


def kinds(model, rules=p.GROUPS, x=None):
    return [group.kind for group in fq.find_groups(fq.capture(model, images() if x is None else x), rules)]


def test_groups_of_a_resnet():
    groups = fq.find_groups(fq.capture(small_resnet(), images()))
    block = ["conv+batch_norm+relu", "conv+batch_norm", "add+relu"]
    assert [group.kind for group in groups] == ["conv+batch_norm+relu", *block, *block, "linear"]
    assert groups[0].names == ["0.0", "0.1", "0.2"]
    assert isinstance(groups[2]["norm"].module, nn.BatchNorm2d) and groups[2]["act"] is None


@pytest.mark.parametrize("act", [nn.ReLU(True), F.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_])
@pytest.mark.parametrize("add", [torch.add, torch.Tensor.add_, lambda a, b: a + b])
def test_every_spelling_matches(act, add):
    def forward(self, x):
        y = F.conv2d(x, self.weight, padding=1)
        y = self.act(F.batch_norm(y, self.norm.running_mean, self.norm.running_var))
        return self.act(add(y, x))

    model = Net(forward, weight=nn.Parameter(torch.randn(3, 3, 3, 3)), norm=norm(3), act=act)
    assert kinds(model) == ["conv+batch_norm+relu", "add+relu"]
    assert kinds(model, p.op(nn.ReLU)) == ["relu", "relu"]


def test_arithmetic_on_sizes_and_integers_is_no_residual():
    model = Net(lambda self, x: self.conv(x + 1)[:, : x.size(1) + x.size(2)].argmax(1) + x.argmax(1), conv=conv())
    assert kinds(model) == ["conv"]


def test_a_reader_of_the_size_is_no_second_reader():
    def forward(self, x):
        y = self.conv(x)
        rows = y.shape[0]
        return self.norm(y).reshape(rows, -1)

    assert kinds(Net(forward, conv=conv(), norm=norm(4))) == ["conv+batch_norm"]


def test_alternatives_conditions_and_rule_order():
    model = nn.Sequential(unit(act=nn.GELU), unit(4, 4, nn.Tanh, kernel=1))
    pointwise = p.conv.where(lambda found: found.module.kernel_size == (1, 1))
    assert kinds(model, p.batch_norm >> (p.op(F.gelu) | p.op("tanh"))) == ["batch_norm+gelu", "batch_norm+tanh"]
    assert kinds(model, [pointwise, p.layer_group]) == ["conv+batch_norm+gelu", "conv"]


def branch(name):
    return p.value("x") >> p.conv(name) >> p.batch_norm(f"{name}_norm")


@p.rule(p.add.of(branch("a"), branch("b")))
def merge_branches(x, a, a_norm, b, b_norm):
    merged, other = fold(a.module, a_norm.module), fold(b.module, b_norm.module)
    merged.weight.data += other.weight
    merged.bias.data += other.bias
    return merged


@pytest.mark.parametrize(("second_input", "convs"), [(lambda x: x, 1), (torch.neg, 2)])
def test_a_name_used_twice_means_one_value(second_input, convs):
    model = Net(lambda self, x: self.a(x) + self.b(second_input(x)), a=unit(act=nn.Identity), b=unit(act=nn.Identity))
    result = Pipeline(Normalize(), Rewrite(merge_branches, warn=False))(fq.capture(model, images()))
    assert count(result, nn.Conv2d) == convs
    assert_equivalent(model, result, images(3))


def test_a_rule_that_declines_says_why_in_the_report():
    @p.rule(p.conv("c") >> p.batch_norm("bn"))
    def fussy(c, bn):
        return p.Skip(f"{c.name} is too small", c)

    model = unit()
    with pytest.warns(p.UnmatchedRuleWarning, match=r"`fussy` matched nowhere.*0 \(conv\): 0 is too small") as caught:
        student = fq.quantize(model, images(), batches(), rules=[fussy, p.relu, p.residual_group])
    assert len(caught) == 1
    assert fq.refusals(student) == [("0", "0 is too small")]
    assert "0 is too small" in str(fq.report(model, student, batches()))


def test_a_rule_may_edit_a_shared_module():
    @p.rule(p.conv("c") >> p.op(torch.neg)("negate"))
    def absorb_sign(c, negate):
        c.module.weight.data.neg_()
        c.module.bias.data.neg_()
        return c.module

    model = Net(lambda self, x: (torch.neg(self.conv(x)), self.conv(2 * x), self.conv.weight.sum()), conv=conv())
    result = Rewrite(absorb_sign)(fq.capture(model, images()))
    assert count(result, nn.Conv2d) == 2
    assert_equivalent(model, result, images())


@p.rule(p.mul.of(p.conv("c"), p.value("gain")))
def absorb_gain(c, gain):
    if gain.constant is None:
        return p.Skip("the gain is computed at run time", c)
    factors = gain.constant.flatten()
    c.module.weight.data *= factors.view(-1, 1, 1) if c.module.transposed else factors.view(-1, 1, 1, 1)
    c.module.bias.data *= factors
    gain.constant.zero_()
    return c.module


GAINS = {
    "parameter": (lambda self, x: self.gain * self.conv(x) + self.gain, 0),
    "computed": (lambda self, x: self.conv(x) * F.normalize(self.gain, dim=0), 0),
    "one for each call": (lambda self, x: self.conv(x) * self.gain.exp() + self.conv(-x) * self.gain.sin(), 0),
    "not constant": (lambda self, x: self.conv(x) * (self.gain + x.mean()), 1),
}


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(("forward", "products"), GAINS.values(), ids=GAINS)
def test_a_rule_absorbs_a_constant(forward, products, cls):
    model = Net(forward, conv=cls(3, 4, 1), gain=nn.Parameter(torch.randn(4, 1, 1)))
    result = Rewrite(absorb_gain, warn=False)(fq.capture(model, images()))
    assert len(p.find_matches(result, p.mul)) == products
    assert_equivalent(model, result, images())


def test_a_replacement_that_has_a_place_for_a_constant_gets_it():
    class Product(fq.Leaf):
        def forward(self, x, gain=1):
            return x * gain

    model = Net(lambda self, x: x * self.gain, gain=nn.Parameter(torch.randn(1)))
    assert_equivalent(model, Rewrite(p.rule(p.mul)(lambda: Product()))(fq.capture(model, images())), images())


def vandal(outcome):
    @p.rule(p.mul.of(p.value("before") >> p.batch_norm("bn"), p.value("gain")))
    def edit(before, bn, gain):
        before.module.weight.data *= 2
        before.module.bias = None
        bn.module.running_var.add_(1)
        bn.module.weight.requires_grad_(False).data = torch.zeros(4)
        bn.module.eps = 1.0
        gain.graph.gain.data.neg_()
        return outcome or bn.module

    return edit


@pytest.mark.parametrize(("apply", "outcome"), [(p.find_matches, None), (p.rewrite, p.Skip("no"))])
def test_finding_and_declining_leave_no_edit(apply, outcome):
    model = Net(lambda self, x: self.unit(x) * self.gain, unit=unit()[:2], gain=nn.Parameter(torch.randn(1)))
    graph = fq.capture(model, images())
    assert apply(graph, vandal(outcome)) or fq.refusals(graph)
    assert_equivalent(model, graph, images())
    assert all(parameter.requires_grad for parameter in graph.parameters())


def test_weights_stay_tied_through_a_rule():
    model = nn.Sequential(conv(3, 3), conv(3, 3)).eval()
    model[1].weight = model[0].weight
    result = Rewrite(p.rule(p.conv("c"))(lambda c: c.module))(fq.capture(model, images()))
    assert result.get_submodule("0").weight is result.get_submodule("1").weight


def test_an_edit_of_a_tied_weight_does_not_reach_the_other_layer():
    @p.rule(p.conv("c") >> p.op("neg"))
    def absorb_sign(c):
        for parameter in c.module.parameters():
            parameter.data.neg_()
        return c.module

    model = Net(lambda self, x: self.second(self.first(x).neg()), first=conv(3, 3), second=conv(3, 3)).eval()
    model.second.weight = model.first.weight
    result = Rewrite(absorb_sign)(fq.capture(model, images()))
    assert "neg" not in result.code
    assert_equivalent(model, result, images())


def test_the_operands_of_a_scaled_sum_keep_their_order():
    model = Net(lambda _, x: torch.add(x.exp(), x.relu(), alpha=2))
    assert kinds(model, p.op(torch.add).of(p.value, p.relu)) and not kinds(model, p.op(torch.add).of(p.relu, p.value))


def test_a_write_between_the_ops_of_a_group_is_respected():
    class ConvPlus(fq.Leaf):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, other):
            return self.layer(x) + other

    def forward(self, x):
        y = self.conv(x)
        x[:, 0] = 0
        return y + x.exp()

    fuse = p.rule(p.conv("c") >> p.add)(lambda c: ConvPlus(c.module))
    model = Net(forward, conv=conv(3, 3))
    result = Rewrite(fuse, warn=False)(fq.capture(model, images()))
    assert "writes in place" in fq.refusals(result)[0][1]
    assert_equivalent(model, result, images())


def test_replacing_an_in_place_op_keeps_its_write():
    def forward(self, x):
        y = self.conv(x)
        y[:, :2].relu_()
        return y

    model = Net(forward, conv=conv())
    result = Rewrite(p.rule(p.relu)(lambda: nn.Hardtanh(0, 1e9)))(fq.capture(model, images()))
    assert count(result, nn.Hardtanh) == 1
    assert_equivalent(model, result, images())


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return torch.einsum("oi,nihw->nohw", self.matrix, x)


def test_own_rules_take_part_in_quantize():
    @p.rule(p.op(Mixer)("mixer"))
    def as_conv(mixer):
        layer = conv(4, 4, 1, bias=False)
        layer.weight.data = mixer.module.matrix.data[..., None, None]
        return layer

    model = nn.Sequential(unit(), Mixer(), norm(4)).eval()
    student = fq.quantize(model, images(), batches(), rules=[as_conv])
    assert isinstance(student.get_submodule("1"), fq.nn.QuantLayer) and student.get_submodule("1").norm is not None
    assert snr(model, student, images()) > 25


def test_a_rule_that_changes_the_numbers_must_say_so():
    model = unit(act=nn.GELU)
    with pytest.raises(fq.PassError, match=r"Rewrite.* changed the output"):
        fq.quantize(model, images(), batches(), rules=[p.rule(p.op(nn.GELU))(lambda: nn.ReLU())])
    student = fq.quantize(model, images(), batches(), rules=[p.rule(p.op(nn.GELU), exact=False)(lambda: nn.ReLU())])
    assert student(images()).min() == 0


def test_hooks_on_a_stock_graph_block_the_match():
    model = unit()
    model[0].register_forward_hook(lambda _, args, y: y.tanh())
    result = fq.passes.FoldBatchNorm()(fx.symbolic_trace(model))
    assert "has hooks" in fq.refusals(result)[0][1]
    assert_equivalent(model, result, images())


def is_wide(found):
    return found.module.out_channels > 99


MISSES = {
    "expected a relu after stem.1 (batch_norm), but found stem.2 (gelu)": p.conv >> p.batch_norm >> p.relu,
    "expected a linear before stem.1 (batch_norm), but found stem.0 (conv)": p.linear >> p.batch_norm >> p.activation,
    "stem.0 (conv) fails `.where` test 1, `is_wide`": p.conv.where(is_wide) >> p.batch_norm,
    "the output of `stem.2` also feeds `add`": p.activation >> p.op("neg"),
    "the pattern calls both `x`": p.add.of(p.value("x"), p.value("x")),
    "has 2 operands where `.of` lists 1": p.add.of(p.value),
    "no op is `Mixer`. No Mixer is a leaf of the graph": p.op(Mixer),
}


@pytest.mark.parametrize(("cause", "pattern"), MISSES.items(), ids=range(len(MISSES)))
def test_a_rule_that_never_matches_warns_of_its_nearest_miss(cause, pattern):
    model = Net(lambda s, x: s.mixer((y := s.stem(x)).neg() + y), stem=unit(act=nn.GELU), mixer=Mixer())
    graph = fq.capture(model, images())
    with pytest.warns(p.UnmatchedRuleWarning) as caught:
        Rewrite([pattern, p.conv])(graph)
    assert [str(warning.message) for warning in caught] == [p.why_unmatched(graph, pattern)]
    assert cause in p.why_unmatched(graph, pattern) and p.why_unmatched(graph, p.conv) is None


@pytest.mark.filterwarnings("error")
def test_a_match_in_any_region_is_enough_and_a_rewrite_can_be_quiet():
    model = Net(lambda s, x: s.b(s.a(x)) if x.sum() > -1e9 else x, a=unit(), b=unit(4, 4, nn.GELU))
    graph = fq.capture(model, images())
    assert fq.opaque_modules(graph)
    Pipeline(Rewrite([p.relu, p.op(nn.GELU)]), Rewrite(p.linear, warn=False))(graph)


def test_what_is_no_op_is_refused_with_near_names():
    for spelling, near in [("rleu", "'relu'"), (nn.ReLU(), "'ReLU'"), (3, "not 3"), (p.relu, "module types")]:
        with pytest.raises(fq.ConfigError, match=near):
            p.op(spelling)


def test_mistakes_in_rules_are_named():
    graph = fq.capture(unit(), images())
    with pytest.raises(fq.ConfigError, match=r"captures \['c'\]"):
        p.rule(p.conv("c"))(lambda layer: None)
    with pytest.raises(fq.ConfigError, match="not a pattern"):
        p.conv >> nn.ReLU
    with pytest.raises(fq.ConfigError, match="not a rule"):
        Rewrite([print])
    with pytest.raises(fq.PassError, match="returned 3"):
        Rewrite(p.rule(p.conv)(lambda: 3))(graph)
    with pytest.raises(fq.PassError, match=r"failed on \[0 \(conv\)\]: ZeroDivisionError"):
        Rewrite(p.rule(p.conv)(lambda: 1 / 0))(graph)
