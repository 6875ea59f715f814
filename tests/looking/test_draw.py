import sys
from collections import OrderedDict
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from helpers import Net, batches, conv, norm, quantized
from torch import fx, nn

import fxquant as fq
from fxquant.looking import draw
from fxquant.looking.boxes import Box, Row
from fxquant.looking.folding import fold
from fxquant.patterns import GROUPS, find_matches, relu

pytest.importorskip("pygraphviz")
X = torch.ones(2, 3, 8, 8)


def elements(drawing, class_name):
    return ElementTree.fromstring(drawing.svg).findall(f".//*[@class='{class_name}']")


def names_in(element):
    return [title.text.rpartition(":")[0] for title in element.findall(".//{*}title")]


def boxes(drawing):
    return [names_in(box) for box in elements(drawing, "ops")]


def marked(drawing, class_name):
    rows = ElementTree.fromstring(drawing.svg).findall(f".//*[@class='{class_name}']/..")
    return {names_in(row)[0]: row.find(f"*[@class='{class_name}']") for row in rows}


def residual():
    return Net(lambda self, x: x + self.b(self.a(x).relu()), a=conv(3, 3, 1), b=conv(3, 3, 1))


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(conv(3, 8), norm(8), nn.ReLU(), conv(8, 8), nn.Flatten()).eval()


def test_groups_are_boxed_and_a_match_is_highlighted_or_drawn_alone(model):
    graph = fq.capture(model, X)
    match = find_matches(graph, GROUPS)[0]
    assert boxes(draw(graph)) == [["0", "1", "2"], ["3"], ["4"]] and len(elements(draw(graph), "edge")) == 4
    for highlight, expected in [(match, "012"), (relu, "2"), ("[34]", "34"), ([match.ops[1].node, "4"], "14")]:
        assert list(marked(draw(graph, highlight), "highlight")) == list(expected)
    assert boxes(draw(match)) == [["0"], ["1"], ["2"], ["3"]]
    assert boxes(draw(fx.symbolic_trace(model))) == boxes(draw(graph))


def test_a_student_shows_its_quantizers_and_its_noisiest_layer(model):
    student = quantized(model, overrides={"3": "w3a8"})
    report = fq.report(model, student, batches())
    drawing = draw(student, find_matches(fq.capture(model, X), GROUPS)[0], report=report)
    assert boxes(drawing)[0] == ["0", "2"] == list(marked(drawing, "highlight"))
    assert len(elements(drawing, "quantizer")) == 3
    shades = {name: float(row.get("opacity")) for name, row in marked(drawing, "noise").items()}
    assert shades["0"] < 0.2 and shades["3"] == 1
    with pytest.raises(fq.ConfigError, match="another model"):
        draw(student, report=replace(report, layers=[replace(report.layers[0], name="other")]))


def test_equal_blocks_fold_unless_highlighted_and_a_tall_picture_has_columns():
    graph = fq.capture(nn.Sequential(*(residual() for _ in range(16))), X)
    drawing = draw(graph)
    assert len(boxes(drawing)) == 3 and "16 \N{MULTIPLICATION SIGN} 0 to 15" in drawing.svg
    assert boxes(drawing)[1] == [", ".join(f"{index}.b" for index in range(16))]
    assert len(elements(draw(graph, "7.b"), "block")) == 2 and ["7.b"] in boxes(draw(graph, "7.b"))
    whole = draw(graph, fold=False)
    assert len(boxes(whole)) == 48 and "to column 2" in whole.svg


def test_folding_hides_no_edge_that_leaves_a_block():
    def forward(self, x):
        middle = self.first(x)
        return self.second(middle) * middle

    first, second = (nn.Sequential(*(residual() for _ in range(4))) for _ in range(2))
    drawing = draw(fq.capture(Net(forward, first=first, second=second), X))
    assert all("first" not in name or "second" not in name for box in boxes(drawing) for name in box)
    assert elements(drawing, "block")


def test_the_levels_of_a_unet_fold_and_keep_their_skip_edge():
    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = skips[-1].sin().cos()
        for up in self.ups:
            x = up(torch.cat([x, skips.pop()], 1)).exp()
        return x

    downs = nn.ModuleList(conv(width, width + 1) for width in (3, 4, 5, 6))
    ups = nn.ModuleList(conv(2 * width, width - 1) for width in (7, 6, 5, 4))
    drawing = draw(fq.capture(Net(forward, downs=downs, ups=ups), X))
    assert drawing.svg.count("4 \N{MULTIPLICATION SIGN} similar") == 2 and "Similar blocks differ" in drawing.svg
    assert boxes(drawing)[0] == ["downs.0, downs.1, downs.2, downs.3"] and len(boxes(drawing)) == 6
    assert len(elements(drawing, "edge")) == 7 + 1


def test_a_folded_block_has_the_worst_noise_and_the_edges_of_all_its_repeats():
    ends = [Box("end", [Row([name], "input")]) for name in "xy"]
    layers = [
        Box("ops", [Row([str(n)], "conv", (n,), noise=n % 7 / 10)], [n - 1 if n > 2 else 0]) for n in range(2, 30)
    ]
    layers[-1].sources.append(1)
    (_, _, layer), _ = fold([*ends, *layers])
    assert layer.rows[0].noise == 0.6 and layer.rows[0].shape is None and layer.sources == [0, 1]


def test_a_dense_block_folds():
    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1).sin()))
        return torch.cat(features, 1)

    layers = nn.ModuleList(conv(3 + index, 1) for index in range(9))
    drawing = draw(fq.capture(Net(forward, layers=layers), X))
    assert "9 \N{MULTIPLICATION SIGN} similar" in drawing.svg and len(boxes(drawing)) == 4


def test_the_graphs_below_an_opaque_module_are_drawn():
    gate = Net(lambda self, x: self.body(x) if x.sum() > 0 else x, body=nn.Sequential(conv(3), nn.ReLU()))
    drawing = draw(fq.capture(gate, X), "body")
    assert boxes(drawing)[1:] == [["body.0", "body.1"]] and "runs its own Python" in drawing.svg


def test_names_stay_text_and_the_file_holds_no_path(tmp_path):
    names = ['</text><script>alert("x")</script>', "a&amp;\\N", "bell\a", "/home/someone/layer"]
    drawing = draw(fq.capture(nn.Sequential(OrderedDict((name, conv(3, 3, 1)) for name in names)), X))
    assert boxes(drawing) == [[names[0]], [names[1]], ["bell\N{REPLACEMENT CHARACTER}"], ["layer"]]
    saved = drawing.save(tmp_path / "graph.svg").read_text("utf-8")
    assert saved == drawing.svg == drawing._repr_svg_() and "<script" not in saved and "someone" not in saved


def test_bad_input_and_a_missing_library_are_explained(model, tmp_path, monkeypatch):
    graph = fq.capture(model, X)
    for call, message in [
        (lambda: draw(model), "capture first"),
        (lambda: draw(graph, "head"), "matches no op"),
        (lambda: draw(graph, 3), "highlight= takes"),
        (lambda: draw(graph, report="report.html"), "report= takes"),
        (lambda: draw(graph).save(tmp_path / "graph.png"), r"as \.svg"),
    ]:
        with pytest.raises(fq.ConfigError, match=message):
            call()
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(fq.ConfigError, match=r"fxquant\[draw\]"):
        draw(graph)


def test_a_pattern_that_highlights_nothing_warns(model):
    with pytest.warns(fq.patterns.UnmatchedRuleWarning, match="nothing is highlighted.*expected a relu"):
        draw(fq.capture(model, X), highlight=relu >> relu)
