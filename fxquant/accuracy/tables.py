"""A report as tables and a summary, which its text and its HTML page share."""

import math
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

if TYPE_CHECKING:
    from fxquant.accuracy.result import LayerRow, OutputRow, Report

MOST_LISTED = 8
"""A message names no more layers than this, so that it can be read at a glance."""

_LAYER_TEXTS = ("layer", "group", "precision")
_LAYER_NUMBERS = ("weights", "bytes", "clipped", "SNR (dB)", "gain if widened (dB)", "rank")


def listed(names: list[str]) -> str:
    text = ", ".join(f"`{name}`" for name in names[:MOST_LISTED])
    if len(names) > MOST_LISTED:
        text += f" and {len(names) - MOST_LISTED} more"
    return text


def summary_lines(report: "Report") -> list[str]:
    lines = [
        f"{report.model or 'The student'}: {report.settings}",
        f"Its parameters take {_size(report.model_bytes)}, from {_size(report.float_model_bytes)}; "
        f"{report.quantized_share:.1%} of its weights are quantized",
    ]
    if report.float_layers:
        lines.append(f"In float: {listed(report.float_layers)}, with {report.float_work:.1%} of the multiply-adds")
    if not all(row.is_tied for row in report.layers):
        lines.append("An SNR in brackets is against the layer's own float form, since the model has no such tensor")
    if report.scores:
        lines.append(f"When the student was made, {report.scores}")
    score = f"Scored on {report.data}; output SNR {report.worst_db:.1f} dB"
    tenths = [row.worst_tenth_db for row in report.outputs if row.worst_tenth_db < report.worst_db]
    if tenths:
        score += f", and {min(tenths):.1f} dB on the worst tenth of the samples"
    return [*lines, score]


def tables(report: "Report", style: str) -> list[str]:
    """`style` is a table format of `tabulate`."""

    def table(rows: Any, headers: Any, alignment: list[str] | None = None) -> str:
        return tabulate(rows, headers, style, disable_numparse=True, colalign=alignment)

    ranks = {row.name: rank for rank, row in enumerate(report.ranking, 1)}
    layers = [_layer_cells(row, ranks[row.name]) for row in report.layers]
    alignment = ["left"] * len(_LAYER_TEXTS) + ["right"] * len(_LAYER_NUMBERS)
    # `tabulate` fails on an alignment for a table without rows.
    result = [table(layers, _LAYER_TEXTS + _LAYER_NUMBERS, alignment if layers else None)]
    if report.repairs:
        result.append(table(report.repairs, ("widened", "to", "because")))
    if report.left_float:
        result.append(table(report.left_float, ("left float", "reason")))
    result.append(table([line for row in report.outputs for line in _output_lines(row)], "keys"))
    if report.decisions:
        changes = [(row.name, f"{row.changed:.1%}") for row in report.decisions]
        result.append(table(changes, ("decision", "answers changed")))
    return result


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def _layer_cells(row: "LayerRow", rank: int) -> list[str]:
    return [
        row.name,
        row.group,
        row.precision,
        f"{row.weights:,}",
        f"{row.size_bytes:,}",
        f"{row.clipped:.3%}",
        f"{row.snr_db:.1f}" if row.is_tied else f"({row.snr_db:.1f})",
        f"{row.gain_db:.1f}",
        str(rank),
    ]


def _output_lines(row: "OutputRow") -> list[dict[str, str]]:
    """A line for the output, with the measures that suit its kind, and a line for each of its parts."""
    whole = {
        "output": row.name,
        "kind": row.kind,
        "SNR (dB)": f"{row.snr_db:.1f}",
        "worst tenth (dB)": f"{row.worst_tenth_db:.1f}",
    }
    if row.kl is not None and row.agreement is not None:
        doubt = ", if logits" if row.kind == "values" else ""
        whole[f"KL{doubt}"] = f"{row.kl:.4f}"
        whole[f"agreement{doubt}"] = f"{row.agreement:.1%}"
    if row.cosine is not None and row.kind in ("values", "embedding"):
        whole["cosine"] = f"{row.cosine:.5f}"
    whole |= {name: f"{value:.4g}" for name, value in row.metrics.items()}
    parts = dict(row.parts)
    if not math.isnan(row.without_skip_db):
        parts[" without its skip path"] = row.without_skip_db
    if not math.isnan(row.without_level_db):
        parts[" without each row's level"] = row.without_level_db
    return [whole, *({"output": row.name + label, "SNR (dB)": f"{decibels:.1f}"} for label, decibels in parts.items())]
