"""HTML with bar plots, for a notebook or a file. All text is escaped here, or by `tabulate` in tables."""

import math
from html import escape
from typing import NamedTuple

_STYLE = """
.fxquant { font: 14px/1.4 system-ui, sans-serif; }
.fxquant .plots { display: flex; flex-wrap: wrap; gap: 0 32px; }
.fxquant figure { flex: 1 1 340px; margin: 0 0 16px; min-width: 0; }
.fxquant figcaption { min-height: 4.5em; }
.fxquant figcaption b { display: block; font-size: 16px; }
.fxquant .bars { display: grid; grid-template-columns: fit-content(45%) 1fr auto; gap: 2px 8px; font-size: 12px; }
.fxquant .bars > span { overflow-wrap: anywhere; }
.fxquant .bars > span:nth-child(3n) { text-align: right; font-variant-numeric: tabular-nums; }
.fxquant svg { width: 100%; height: 14px; align-self: center; }
.fxquant .table { overflow-x: auto; margin: 16px 0; }
.fxquant table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.fxquant th, .fxquant td { padding: 3px 10px; border-bottom: 1px solid #8884; text-align: left; }
"""
_LOOKS = ('fill="#0072b2" y="15%" height="70%"', 'fill="#e69f00" y="0" height="100%"')


class Series(NamedTuple):
    label: str
    spans: list[tuple[float, float]]


def _percent(value: float, spans: list[tuple[float, float]]) -> float:
    ends = [0.0, *(end for span in spans for end in span if math.isfinite(end))]
    share = ((0 if math.isnan(value) else value) - min(ends)) / (max(ends) - min(ends) or 1)
    return 100 * min(1.0, max(0.0, share))


def plot(title: str, explanation: str, names: list[str], series: list[Series]) -> str:
    """A row of bars for each name. Of two series the second lies on top, and each row then has a scale of its own."""
    everything = [span for each in series for span in each.spans]

    def text(start: float, end: float) -> str:
        return f"{start:.3g} to {end:.3g}" if len(series) > 1 else f"{end:.1f}"

    rows = []
    for index, name in enumerate(names):
        bars, scale = "", [each.spans[index] for each in series] if len(series) > 1 else everything
        for each, look in zip(series, _LOOKS[: len(series)][::-1], strict=True):
            left, right = sorted(_percent(end, scale) for end in each.spans[index])
            tip = escape(f"{each.label}: {text(*each.spans[index])}")
            bars += f'<rect x="{left:.2f}%" width="{right - left:.2f}%" {look}><title>{tip}</title></rect>'
        rows.append(f"<span>{escape(name)}</span><svg>{bars}</svg><span>{text(*series[-1].spans[index])}</span>")
    caption = f"<figcaption><b>{escape(title)}</b>{escape(explanation)}</figcaption>"
    return f'<figure>{caption}<div class="bars">{"".join(rows)}</div></figure>'


def fragment(summary: list[str], plots: list[str], tables: list[str]) -> str:
    body = f'<p>{"<br>".join(map(escape, summary))}</p><div class="plots">{"".join(plots)}</div>'
    body += "".join(f'<div class="table">{table}</div>' for table in tables)
    return f'<div class="fxquant"><style>{_STYLE}</style>{body}</div>'


def document(body: str, title: str) -> str:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    frame = f'<body style="font-family: system-ui, sans-serif; margin: 24px"><h1>{escape(title)}</h1>'
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head>{frame}{body}</body></html>\n'
