import pytest
import torch
import torch.nn.functional as F
from helpers import Net, count
from torch import nn

import fxquant as fq
from fxquant import patterns as p
from fxquant.graph.ops import ops
from fxquant.passes import Rewrite
from fxquant.testing import assert_equivalent

X = torch.linspace(-1, 1, 32).view(2, 4, 4)


def captured(forward, **members):
    layers = {name: nn.Linear(4, 4) for name in "abc"}
    return fq.capture(Net(forward, **layers, **members), X)


def row(*modules):
    return fq.capture(nn.Sequential(*modules), X)


def found(graph, pattern):
    return [match.names for match in p.find_matches(graph, pattern)]


def names(captures):
    return [op and op.name for op in captures]


FLOWS = {
    "stack": lambda a, b, c: torch.stack([a, b, c], 1),
    "einsum": lambda a, b, c: torch.einsum("nij,nij,nij->ni", a, b, c),
    "baddbmm": lambda a, b, c: torch.baddbmm(a, batch2=c, batch1=b),
    "clamp": lambda a, b, c: a.clamp(max=c, min=b),
    "scaled_dot_product_attention": lambda a, b, c: F.scaled_dot_product_attention(value=c, query=a, key=b),
}


@pytest.mark.parametrize("kind", FLOWS)
def test_operands_are_all_the_tensors_in_the_order_of_the_parameters(kind):
    graph = captured(lambda s, x: FLOWS[kind](s.a(x), s.b(x), s.c(x)))
    (last,) = [op for op in ops(graph) if op.kind == kind]
    assert names(map(last.at, last.operands)) == ["a", "b", "c"]
    (match,) = p.find_matches(graph, p.op(last.spelling).of(p.linear, p.linear("second"), p.linear))
    assert match["second"].name == "b" and names(match["second"].readers) == [last.name]


def test_a_mask_is_an_operand_but_sizes_and_weights_are_not():
    graph = captured(lambda s, x: torch.where(x > 0, F.linear(x, s.a.weight), x).view(x.size(0), -1))
    counts = {op.kind: len(op.operands) for op in ops(graph)}
    assert (counts["where"], counts["linear"], counts["reshape"]) == (3, 1, 1)
    assert found(graph, p.linear.of(p.value)) and found(graph, p.linear.of(p.value, p.value))


def is_early(op):
    return op.name < "2"


COMPOSITES = [
    "conv | linear",
    "(conv | linear) >> optional(relu)",
    "linear >> relu | conv",
    "repeat(linear >> relu, at_least=1)",
    "siblings(op(nn.Linear, F.silu), at_least=1)",
    "optional(linear)",
]


@pytest.mark.parametrize("source", COMPOSITES)
def test_every_pattern_takes_a_name_a_test_and_operands_and_prints_as_written(source):
    scope = vars(p) | {"nn": nn, "F": F, "is_early": is_early}
    pattern = eval(source, scope)
    refined = pattern("n").where(is_early).of(p.value("x"))
    assert repr(pattern) == source and repr(refined).endswith('("n").where(is_early).of(value("x"))')
    graph = row(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU())
    (match,) = p.find_matches(graph, eval(repr(refined), scope))
    last = match["n"][-1] if isinstance(match["n"], list) else match["n"]
    assert match.names[0] == "0" and last is match.ops[-1] and match["x"].kind == "placeholder"


def test_bad_arguments_are_named():
    mistakes = {
        "name of its capture": lambda: p.add(p.conv),
        "function of an op": lambda: p.conv.where(True),
        "holds none": lambda: p.repeat(p.value),
        "whole number from 1": lambda: p.siblings(p.conv, at_least=0),
        "not a pattern": lambda: p.repeat(nn.ReLU),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(fq.ConfigError, match=message):
            mistake()


def test_a_repeat_is_longest_first_and_stops_at_a_second_reader():
    graph = captured(lambda s, x: s.c(s.b(y := s.a(x)).relu()) + y)
    (match,) = p.find_matches(graph, p.repeat(p.linear("ls") >> p.optional(p.relu("acts")), at_least=2))
    assert names(match["ls"]) == ["b", "c"] and names(match["acts"]) == ["relu", None]
    assert "a chain of 1, where 2" in p.why_unmatched(graph, p.repeat(p.linear, at_least=2))


def test_siblings_may_be_chains():
    graph = captured(lambda s, x: (s.c(x).relu(), s.b(x).tanh(), s.a(x).relu()))
    (match,) = p.find_matches(graph, p.value("x") >> p.siblings(p.linear("ls") >> p.relu))
    assert names(match["ls"]) == ["c", "a"] and match["x"].kind == "placeholder"
    assert "one of 3 such readers" in p.why_unmatched(graph, p.siblings(p.linear, at_least=4))


class Each(fq.Leaf):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layer.module for layer in layers)

    def forward(self, x):
        return tuple(layer(x) for layer in self.layers)


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("at_least", [1, 2])
def test_a_replacement_gives_its_results_in_the_order_of_its_ops(inline, at_least):
    @p.rule(p.siblings(p.linear("ls"), at_least))
    def together(ls):
        return p.Replace(Each(ls[::-1]), ls[::-1], inline=inline)

    graph = captured(lambda s, x: s.c(s.a(x).exp() - s.b(x)))
    result = Rewrite(together)(graph)
    assert inline or count(result, Each) == 3 - at_least
    assert_equivalent(graph, result, X)


def test_a_wrong_number_of_results_is_refused():
    graph = captured(lambda s, x: s.a(x) - s.b(x))
    with pytest.raises(fq.PassError, match=r"one result for each of \['a', 'b'\].*returns 1"):
        Rewrite(p.rule(p.siblings(p.linear("ls")))(lambda ls: ls[0].module))(graph)


def test_inputs_that_come_late_are_computed_first_unless_they_need_a_result():
    class Products(fq.Leaf):
        def forward(self, x, first, second):
            return x * first, x * second

    both = p.rule(p.siblings(p.mul))(lambda: Products())
    graph = captured(lambda s, x: (x * s.a(x)).exp() + x * s.b(x))
    result = Rewrite(both)(graph)
    assert count(result, Products) == 1
    assert_equivalent(graph, result, X)
    result = Rewrite(both, warn=False)(captured(lambda s, x: x * s.b(x * s.a(x))))
    assert "computed from its own" in fq.refusals(result)[0][1]


def with_noise(_, x):
    return x * x.exp(), x * torch.rand(4)


def with_a_write(_, x):
    other = x.exp()
    first = x * x.sin()
    other[0] = 0
    return first, x * other.cos()


@pytest.mark.parametrize(("forward", "reason"), [(with_noise, "has a side effect"), (with_a_write, "writes in place")])
def test_a_late_input_is_not_computed_earlier_if_that_changes_it(forward, reason):
    products = p.rule(p.siblings(p.mul("products")))(lambda products: None)
    assert reason in p.why_unmatched(captured(forward), products)


def test_a_merging_rule_takes_as_many_rounds_as_it_needs():
    drop_second = p.rule(p.relu >> p.relu)(lambda: nn.ReLU())
    assert count(Rewrite(drop_second)(row(*[nn.ReLU() for _ in range(8)])), nn.ReLU) == 1
    absorb = p.rule(p.op(nn.Sigmoid) >> p.relu)(lambda: nn.Sigmoid())
    assert count(Rewrite(absorb)(row(nn.Sigmoid(), *[nn.ReLU() for _ in range(34)])), nn.ReLU) == 0


def test_a_rule_sees_what_a_later_rule_made():
    rules = [p.rule(p.op(nn.GELU))(lambda: nn.Tanh()), p.rule(p.relu)(lambda: nn.GELU())]
    assert count(Rewrite(rules)(row(nn.ReLU())), nn.Tanh) == 1


def test_rules_that_keep_their_module_apply_once():
    @p.rule(p.linear("a"), exact=False)
    def shift(a):
        a.module.bias.data += 1
        return a.module

    wrap = p.rule(p.linear("a"))(lambda a: nn.Sequential(nn.Tanh(), a.module))
    graph = row(nn.Linear(4, 4))
    assert_equivalent(Net(lambda s, x: s.graph(x.tanh()) + 1, graph=graph), Rewrite([shift, wrap])(graph), X)


def test_rules_that_never_settle_are_named():
    @p.rule(p.relu)
    def there():
        return nn.GELU()

    @p.rule(p.op(nn.GELU))
    def back():
        return nn.ReLU()

    @p.rule(p.relu)
    def double():
        return nn.Sequential(nn.ReLU(), nn.ReLU())

    for rules, message in [([there, back], "`there` and `back` never settle"), (double, "`double` never settles")]:
        with pytest.raises(fq.PassError, match=message):
            Rewrite(rules)(row(nn.ReLU()))


@pytest.mark.parametrize("shape", ["optionals", "repeat"])
def test_the_work_for_each_node_is_bounded(shape):
    calls = []
    relu = p.relu.where(lambda op: calls.append(op) is None)
    pattern = p.linear >> p.repeat(relu)
    if shape == "optionals":
        pattern = p.linear
        for index in range(12):
            pattern = pattern >> p.optional(relu(f"r{index}"))
    assert not found(torch.fx.symbolic_trace(nn.Sequential(*[nn.ReLU() for _ in range(60)])), pattern)
    assert len(calls) < 60 * (12 * 12 if shape == "optionals" else 3)
