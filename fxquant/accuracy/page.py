"""A report as HTML with bar plots, for a notebook or a file. All text is escaped here, or by `tabulate` in tables."""

import math
import re
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from fxquant.accuracy.histograms import BINS, BINS_INSIDE, BINS_OUTSIDE, TALLEST, Histogram
from fxquant.accuracy.tables import detail_tables, layer_table, summary_lines, verdict_line

if TYPE_CHECKING:
    from fxquant.accuracy.result import Report

_STYLE = """
.fxquant { font: 14px/1.4 system-ui, sans-serif; }
.fxquant .verdict { font-size: 18px; font-weight: 600; padding: 8px 12px; border-left: 6px solid; background: #8881; }
.fxquant ul { padding-left: 20px; }
.fxquant li, .fxquant .verdict { margin: 4px 0; overflow-wrap: anywhere; }
.fxquant .plots { display: flex; flex-wrap: wrap; gap: 0 32px; }
.fxquant figure { flex: 1 1 340px; margin: 0 0 16px; min-width: 0; }
.fxquant figcaption { min-height: 4.5em; }
.fxquant figcaption b { display: block; font-size: 16px; }
.fxquant .bars { display: grid; grid-template-columns: fit-content(45%) 1fr auto; gap: 2px 8px; font-size: 12px; }
.fxquant .bars > span { overflow-wrap: anywhere; }
.fxquant .bars > span:nth-child(3n) { text-align: right; font-variant-numeric: tabular-nums; }
.fxquant svg { width: 100%; height: 14px; align-self: center; }
.fxquant .histograms { display: grid; grid-template-columns: repeat(auto-fill, minmax(170px, 1fr)); gap: 12px 16px; }
.fxquant .histograms > div { align-self: end; font-size: 12px; overflow-wrap: anywhere; }
.fxquant .histograms svg { display: block; height: 48px; }
.fxquant .table { overflow-x: auto; margin: 16px 0; }
.fxquant table { overflow-wrap: normal; border-collapse: collapse; font-variant-numeric: tabular-nums; }
.fxquant th, .fxquant td { padding: 3px 10px; border-bottom: 1px solid #8884; text-align: left; }
"""
_VERDICT_COLORS = {"good": "#009e73", "poor": "#e69f00", "ruined": "#d55e00"}
_BLUE = 'fill="#0072b2" y="15%" height="70%"'
_ORANGE = 'fill="#e69f00" y="0" height="100%"'

_Span = tuple[float, float]


class _Bar(NamedTuple):
    label: str
    span: _Span
    text: str
    look: str


def document(body: str, title: str) -> str:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    style = "font-family: system-ui, sans-serif; margin: 24px; overflow-wrap: anywhere"
    frame = f'<body style="{style}"><h1>{escape(title)}</h1>'
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>{frame}{body}</body></html>\n'


def fragment(report: "Report") -> str:
    """The verdict, the summary, the plots and the tables, in one element that brings its own style."""

    def boxed(tables: list[str]) -> str:
        return "".join(f'<div class="table">{table}</div>' for table in tables)

    color = _VERDICT_COLORS.get(report.verdict, "#888")
    body = f'<p class="verdict" style="border-color: {color}">{escape(verdict_line(report))}</p>'
    body += "<ul>" + "".join(f"<li>{_with_code(line)}</li>" for line in summary_lines(report)) + "</ul>"
    body += boxed(detail_tables(report, "html"))
    body += f'<h3>Layers</h3><div class="plots">{"".join(_plots(report))}</div>{_histograms(report.histograms)}'
    body += "<h3>Table of layers</h3>" + boxed([layer_table(report, "html")])
    return f'<div class="fxquant"><style>{_STYLE}</style>{body}</div>'


def _with_code(line: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(line))


def _plots(report: "Report") -> list[str]:
    errors = _decibel_rows("signal to noise", [(row.name, row.snr_db) for row in report.layers])
    gains = _decibel_rows("gain", [(row.name, row.gain_db) for row in report.ranking])
    ranges = [_range_row(row.name, row.input_seen, row.input_range) for row in report.layers]
    return [
        _figure("SNR by layer", "Each layer's output against the float model's, in dB. Higher is better.", errors),
        _figure("Sensitivity", "How far the output SNR would rise, in dB, if this layer were float.", gains),
        _figure(
            "Ranges",
            "Each layer's input: the clamp range in blue, over the values seen in orange. Each row has its own scale.",
            ranges,
        ),
    ]


def _histograms(histograms: list[Histogram]) -> str:
    """The bars count a sample of the values, so they may miss a rare outlier. The clipped share counts every value."""
    activations = [_histogram(each) for each in histograms if each.clipped is not None]
    weights = [_histogram(each) for each in histograms if each.clipped is None]
    legend = "The blue band is the clamp range, and orange values are clipped. Heights are on a log scale."
    sections = ""
    for title, plots in (("Histograms of activations", activations), ("Histograms of weights", weights)):
        if plots:
            sections += f'<h3>{title}</h3><p>{legend}</p><div class="histograms">{"".join(plots)}</div>'
    return sections


def _histogram(histogram: Histogram) -> str:
    inside = outside = ""
    for index, height in enumerate(histogram.heights):
        bar = f"M{index} {TALLEST}v-{height}h1v{height}z" if height else ""
        if BINS_OUTSIDE <= index < BINS_OUTSIDE + BINS_INSIDE:
            inside += bar
        else:
            outside += bar
    band = f'<rect x="{BINS_OUTSIDE}" width="{BINS_INSIDE}" height="{TALLEST}" fill="#0072b2" opacity="0.15"/>'
    bars = f'<path d="{inside}" fill="#0072b2"/><path d="{outside}" fill="#e69f00"/>'
    plot = f'<svg viewBox="0 0 {BINS} {TALLEST}" preserveAspectRatio="none">{band}{bars}</svg>'
    text = histogram.scheme.removesuffix(" per tensor")
    if histogram.clipped is not None:
        text += f", {100 * histogram.clipped:.3g}% clipped"
    if not histogram.heights:
        text += ", too few values to draw"
    return f"<div><b>{escape(histogram.name)}</b>{plot}{escape(text)}</div>"


def _figure(title: str, explanation: str, rows: list[str]) -> str:
    caption = f"<figcaption><b>{escape(title)}</b>{escape(explanation)}</figcaption>"
    return f'<figure>{caption}<div class="bars">{"".join(rows)}</div></figure>'


def _decibel_rows(label: str, figures: list[tuple[str, float]]) -> list[str]:
    """One bar for each name, all to the same scale."""
    scale = _scale_for([decibels for _, decibels in figures])
    return [_row(name, [_Bar(label, (0, decibels), f"{decibels:.1f}", _BLUE)], scale) for name, decibels in figures]


def _range_row(name: str, seen: _Span, covered: _Span) -> str:
    def bar(label: str, span: _Span, look: str) -> _Bar:
        return _Bar(label, span, f"{span[0]:.3g} to {span[1]:.3g}", look)

    return _row(name, [bar("values seen", seen, _ORANGE), bar("range", covered, _BLUE)], _scale_for([*seen, *covered]))


def _row(name: str, bars: list[_Bar], scale: _Span) -> str:
    """The last bar lies on top, and its text ends the row."""
    rectangles = ""
    for bar in bars:
        left, right = sorted(_percent(end, scale) for end in bar.span)
        tip = escape(f"{bar.label}: {bar.text}")
        rectangles += f'<rect x="{left:.2f}%" width="{right - left:.2f}%" {bar.look}><title>{tip}</title></rect>'
    return f"<span>{escape(name)}</span><svg>{rectangles}</svg><span>{bars[-1].text}</span>"


def _scale_for(values: list[float]) -> _Span:
    """The narrowest span that holds zero and all finite values."""
    ends = [0.0, *filter(math.isfinite, values)]
    return min(ends), max(ends)


def _percent(value: float, scale: _Span) -> float:
    low, high = scale
    if math.isnan(value):
        value = 0
    share = (value - low) / (high - low or 1)
    return 100 * min(1.0, max(0.0, share))
