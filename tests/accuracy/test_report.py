import html
import json
import math
from dataclasses import replace

import pytest
from helpers import Net, batches, conv, norm, quantized, small_resnet, snr, unit
from torch import cat, nn

import fxquant as fq


def test_each_layer_has_its_group_precision_and_error():
    model, data = small_resnet(), batches()
    student = quantized(model, overrides={"3.a": "w2a8"})
    report = fq.report(model, student, iter(data))
    rows = {row.name: row for row in report.layers}
    assert list(rows) == ["0.0", "1.a.0", "1.b.0", "3.a.0", "3.b.0", "6"]
    assert (rows["3.a.0"].group, rows["3.a.0"].precision, rows["3.a.0"].weights) == (
        "conv+batch_norm+relu",
        "w2a8",
        576,
    )
    assert rows["3.a.0"].snr_db < rows["1.b.0"].snr_db - 10
    assert report.output_snr_db == pytest.approx(snr(model, student, cat(data)), abs=0.1) == rows["6"].snr_db
    assert (report.left_float, report.quantized_share) == ([], 1.0)
    assert "3.a.0    conv+batch_norm+relu  w2a8" in str(report)


def test_everything_left_float_has_a_reason():
    tapped = Net(lambda self, x: self.norm(y := self.conv(x)) * y, conv=conv(4), norm=norm(4))
    gate = Net(lambda self, x: x if x.sum() > 0 else -x)
    model = nn.Sequential(unit(act=nn.GELU), nn.GroupNorm(2, 4), tapped, gate, conv(4, 4, 1)).eval()
    report = fq.report(model, quantized(model, overrides={"4": "float"}), batches())
    reasons = dict(report.left_float)
    assert "gelu in float" in reasons["0.2"] and "GroupNorm" in reasons["1"] and "also feeds" in reasons["2.norm"]
    assert "branches on tensor values" in reasons["3"] and "override" in reasons["4"]
    assert report.quantized_share == pytest.approx((108 + 144) / (108 + 144 + 16))


def test_layers_are_ranked_by_the_damage_they_do_alone():
    model, data = small_resnet(), batches()
    report = fq.report(model, quantized(model, overrides={"1.b": "w2a8"}), [*data, 3 * data[0]])
    worst, following = report.ranking[:2]
    assert worst.name == "1.b.0" and worst.alone_db < following.alone_db - 6
    assert worst.size_bytes == 576 // 4 + 8 * 8 and report.size_bytes == sum(row.size_bytes for row in report.layers)
    first, x = report.layers[0], cat([*data, 3 * data[0]])
    assert first.input_seen == (x.min().item(), x.max().item())
    assert first.clipped == pytest.approx(
        ((x < first.input_range[0]) | (x > first.input_range[1])).float().mean().item(), rel=0.05
    )


def test_saved_forms_hold_names_as_text(tmp_path):
    name = "<script>alert('é')</script>&"
    model = nn.Sequential(unit(), conv(4)).eval()
    report = fq.report(model, quantized(model), batches())
    report = replace(report, histograms=[replace(report.histograms[0], name=name)])
    report = replace(
        report, layers=[replace(row, name=name, alone_db=math.inf) for row in report.layers], left_float=[(name, name)]
    )
    saved = json.loads(report.save(tmp_path / "report.json").read_text())
    assert (saved["layers"][0]["name"], saved["layers"][0]["alone_db"], saved["ranking"]) == (name, None, [name, name])
    page = report.save(tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page and "http" not in page and html.unescape(page).count(name) == 2 * 4 + 3
    assert page.count("<figure>") == 3 and report._repr_html_() in page
    with pytest.raises(fq.ConfigError, match=r"\.json or \.html"):
        report.save(tmp_path / "report.txt")


def test_the_page_draws_each_tensor_against_its_range():
    model, data = nn.Sequential(conv(3, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), conv(8, 2, 1)).eval(), batches()
    student = quantized(model)
    fitting, loud = (fq.report(model, student, [x * gain for x in data]) for gain in (0.4, 3))
    assert {"input_1", "0", "1", "3"} <= {each.name for each in fitting.histograms}
    quiet_input, loud_input, weights = fitting.histograms[0], loud.histograms[0], loud.histograms[1]
    assert not any(quiet_input.heights[:10] + quiet_input.heights[-10:]) and max(quiet_input.heights) == 12
    assert all(loud_input.heights) and loud_input.clipped == loud.layers[0].clipped > 0.1
    assert (
        not any(weights.heights[:4] + weights.heights[-4:]) and all(weights.heights[14:26]) and weights.clipped is None
    )
    assert loud.histograms[-1].heights == (), "a few values would be a sample of the data"
    assert loud.to_html().count("preserveAspectRatio") == len(loud.histograms)
    assert "histogram" not in loud.to_json() + str(loud).lower()
