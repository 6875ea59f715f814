"""A report as tables and a summary, which its text and its HTML page share."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

if TYPE_CHECKING:
    from fxquant.accuracy.result import FileRow, LayerRow, OutputRow, Report

MOST_LISTED = 8
"""A message names no more layers than this, so that it can be read at a glance."""
ENOUGH_SAMPLES = 32
"""With fewer, one sample moves the agreement by over three points."""

_FEWEST_WITH_A_TENTH = 10
_LAYER_TEXTS = ("layer", "group", "precision")
_LAYER_NUMBERS = ("weights", "bytes", "clipped", "SNR (dB)", "gain if widened (dB)", "noise rank")


def listed(names: list[str]) -> str:
    text = ", ".join(f"`{name}`" for name in names[:MOST_LISTED])
    if len(names) > MOST_LISTED:
        text += f" and {len(names) - MOST_LISTED} more"
    return text


def text_of(report: "Report", with_details: bool) -> str:
    """A name may hold anything, and a terminal would obey its control characters."""
    summary = "\n".join(map(_printable, [verdict_line(report), *summary_lines(report)]))
    details = [*detail_tables(report, "simple"), layer_table(report, "simple")] if with_details else []
    return "\n\n".join([summary, *details])


def verdict_line(report: "Report") -> str:
    return f"Verdict: {report.verdict}, since {report.reason}" if report.reason else f"Verdict: {report.verdict}"


def summary_lines(report: "Report") -> list[str]:
    """What follows the verdict: the model, its size and time, and the figure of each output."""
    lines = [
        f"{report.model or 'The student'}: {report.settings}",
        f"Parameters: {_size(report.model_bytes)}, against {_size(report.float_model_bytes)} in float32; "
        f"{report.quantized_share:.1%} of the weights are quantized",
        *file_lines(report.files),
        _score_line(report),
        *(f"`{row.name}` ({row.kind}): {_figures_of(row)}" for row in report.outputs[:MOST_LISTED]),
    ]
    if len(report.outputs) > MOST_LISTED:
        lines.append(f"The table of outputs lists {len(report.outputs) - MOST_LISTED} more outputs")
    lines += [f"`{row.name}` (decision): {row.changed:.1%} of its answers changed" for row in report.decisions]
    lines += _caveats(report)
    if report.repairs:
        lines.append(f"Widened (given more precision) for accuracy: {listed([name for name, _, _ in report.repairs])}")
    if report.float_layers:
        lines.append(f"In float: {listed(report.float_layers)}, with {report.float_work:.1%} of the multiply-adds")
    if report.scores:
        lines.append(f"When the student was made, {report.scores}")
    return [*lines, *report.notes]


def file_lines(files: list["FileRow"]) -> list[str]:
    lines = []
    for file in files:
        lines.append(f"{file.name} is {_size(file.size_bytes)}")
        if file.time and file.float_time:
            own, of_float = file.time.milliseconds, file.float_time.milliseconds
            lines.append(
                f"{file.name} takes {in_three_digits(own)} ms in {file.time.runtime} for {file.timed_on}, which is "
                f"{own / of_float:.2f} of float's {in_three_digits(of_float)} ms in {file.float_time.runtime}"
            )
        elif file.why_not_timed:
            lines.append(f"{file.name} is not timed: {file.why_not_timed}")
    return lines


def in_three_digits(number: float) -> str:
    decimals = 2 - math.floor(math.log10(number)) if number > 0 else 0
    return f"{number:.{max(decimals, 0)}f}"


def _score_line(report: "Report") -> str:
    line = f"Scored on {report.data}; output SNR {report.worst_db:.1f} dB"
    with_a_tenth = [row for row in report.outputs if row.samples >= _FEWEST_WITH_A_TENTH]
    tenths = [row.worst_tenth_db for row in with_a_tenth if row.worst_tenth_db < report.worst_db]
    if tenths:
        line += f", and {min(tenths):.1f} dB on the worst tenth of the samples"
    return line


def _caveats(report: "Report") -> list[str]:
    """What keeps a reader from taking the verdict and the figures for a contradiction."""
    lines = []
    if report.verdict == "good" and any(row.kind in ("classes", "tokens") for row in report.outputs):
        lines.append("For logits, the KL divergence matters more than the SNR")
    counts = [row.samples for row in report.outputs if row.kind != "tokens"]  # Each text has many tokens.
    if counts and max(counts) < ENOUGH_SAMPLES:
        lines.append(f"These figures are rough, since they rest on fewer than {ENOUGH_SAMPLES} samples")
    return lines


def _figures_of(row: "OutputRow") -> str:
    """The figures by which people judge an output of this kind, and then the user's own."""
    as_logits = f"top-1 agreement with float {row.agreement or 0:.1%}, KL divergence {row.kl or 0:.4f}"
    if row.kind in ("classes", "tokens") and row.kl is not None:
        figures = [as_logits]
    elif row.kind == "embedding" and row.cosine is not None:
        figures = [f"cosine similarity with float {row.cosine:.5f}"]
    else:
        figures = [f"SNR {row.snr_db:.1f} dB", *(f"{db:.1f} dB in `{index}`" for index, db in row.parts.items())]
        if row.kl is not None and row.may_be_logits:
            figures.append(f"and if they are logits, {as_logits}")
    return ", ".join([*figures, *(f"{name} {value:.4g}" for name, value in row.metrics.items())])


# In the functions below, `style` is a table format of `tabulate`.


def detail_tables(report: "Report", style: str) -> list[str]:
    lines = [line for row in report.outputs for line in _output_lines(row)]
    headers = list(dict.fromkeys(key for line in lines for key in line))
    result = [_table([[line.get(key, "") for key in headers] for line in lines], headers, style)] if lines else []
    if report.repairs:
        result.append(_table(report.repairs, ("widened", "to", "because"), style))
    if report.left_float:
        result.append(_table(report.left_float, ("left float", "reason"), style))
    return result


def layer_table(report: "Report", style: str) -> str:
    ranks = {row.name: rank for rank, row in enumerate(report.ranking, 1)}
    layers = [_layer_cells(row, ranks[row.name]) for row in report.layers]
    alignment = ["left"] * len(_LAYER_TEXTS) + ["right"] * len(_LAYER_NUMBERS)
    # `tabulate` fails on an alignment for a table without rows.
    table = _table(layers, _LAYER_TEXTS + _LAYER_NUMBERS, style, alignment if layers else None)
    if all(row.is_tied for row in report.layers):
        return table
    return f"An SNR in brackets compares the layer with itself in float, since a pass changed its output\n{table}"


def _table(rows: Iterable[Sequence[str]], headers: Sequence[str], style: str, alignment: Any = None) -> str:
    cells = [[_printable(cell) for cell in row] for row in rows]
    return tabulate(cells, [_printable(name) for name in headers], style, disable_numparse=True, colalign=alignment)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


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
    if row.kl is not None and row.agreement is not None and (row.kind != "values" or row.may_be_logits):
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
        parts[" without each row's mean"] = row.without_level_db
    return [whole, *({"output": row.name + label, "SNR (dB)": f"{decibels:.1f}"} for label, decibels in parts.items())]
