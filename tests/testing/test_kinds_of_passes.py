import copy

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.optimization import fuse
from torch.fx.passes.infra.pass_base import PassResult

from fxquant import patterns as p
from fxquant.passes import Pass, Rewrite
from fxquant.testing import check_pass, groups, layers


class Scale(Pass):
    def __init__(self, factor, exact=False):
        self.factor, self.exact = factor, exact

    def edit(self, graph, prefix):
        next(graph.parameters()).data.mul_(self.factor)


def check(step, **options):
    check_pass(step, layers(without={"dead_channels"}), max_examples=3, shrink=False, **options)


def test_each_allowance_lifts_only_its_own_check():
    check(Scale(2), idempotent=False)
    with pytest.raises(AssertionError, match="give `idempotent=False`"):
        check(Scale(2))
    with pytest.raises(AssertionError, match="The graphs first differ"):
        check(Scale(2, exact=True), idempotent=False)


def test_an_inexact_step_must_keep_shapes_and_finite_values(capsys):
    check_pass(p.rule(p.activation, exact=False)(lambda: nn.Softsign()), groups(), max_examples=10)
    with pytest.raises(AssertionError, match="changed more than values"):
        check(p.rule(p.layer("layer"), exact=False)(lambda layer: nn.Flatten(0)))
    with pytest.raises(AssertionError, match="NaN or infinity"):
        check(Scale(torch.nan), idempotent=False)
    assert "idempotent=False)" in capsys.readouterr().out


def test_a_pass_that_traces_again_is_checked():
    plain = groups(ranks=[2], without={"transposed", "shared_modules"})
    check_pass(fuse, plain, max_examples=15)
    with pytest.raises(AssertionError, match="changed none"):
        check(fx.symbolic_trace)


def test_transformer_classes_and_pass_results_are_taken():
    class Negate(fx.Transformer):
        def call_module(self, target, args, kwargs):
            return -super().call_module(target, args, kwargs)

    def doubles(graph):
        result = copy.deepcopy(graph)
        next(result.parameters()).data.mul_(2)
        return PassResult(result, True)

    for step in (Negate, doubles):
        with pytest.raises(AssertionError, match="The graphs first differ"):
            check(step)


@pytest.mark.parametrize("wrap", [list, Rewrite])
def test_each_of_several_rules_must_match(wrap):
    @p.rule(p.layer("layer"), exact=False)
    def squash(layer):
        return nn.Sequential(layer.module, nn.Tanh())

    @p.rule(p.op(nn.Tanh), exact=False)
    def after_squash():
        return nn.Softsign()

    @p.rule(p.layer >> p.op(nn.Mish))
    def never():
        return nn.Identity()

    with pytest.raises(AssertionError, match=r"rules \[never\] matched in none.*expected `Mish` after"):
        check(wrap([squash, after_squash, never]), idempotent=False)


def test_a_rule_that_matches_and_returns_nothing_is_told_so():
    with pytest.raises(AssertionError, match=r"changed none.*each match was left as it was"):
        check(p.rule(p.layer)(lambda: None))
