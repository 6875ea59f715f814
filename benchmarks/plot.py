"""The README's picture: each tool's error and latency, with a row for each model."""

import io

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Figures = dict[str, float]
"""By tool."""

_INK, _FAINT, _BAND = "#24292f", "#6e7781", "#f3f5f7"
_STYLES = {
    "fxquant": {"marker": "o", "s": 80, "color": "#d55e00", "edgecolors": "white", "zorder": 3},
    "Brevitas": {"marker": "^", "s": 50, "color": "#009e73", "linewidths": 0, "zorder": 2},
    "NNCF": {"marker": "s", "s": 38, "color": "#0072b2", "linewidths": 0, "zorder": 2},
    "`quantize_static`": {"marker": "D", "s": 30, "color": "#8c959f", "linewidths": 0, "zorder": 2},
}
_NUDGE = 0.13  # Each tool has its own height in a row, so that equal figures do not hide each other.
_PANELS = (
    ("Error on photos", "KL divergence from float"),
    ("Error on unlike images", "KL divergence from float"),
    ("Latency in ONNX Runtime", "share of float's time"),
)
_SETTINGS = {
    "font.size": 10,
    "text.color": _INK,
    "axes.edgecolor": _FAINT,
    "xtick.color": _FAINT,
    "svg.hashsalt": "fxquant",  # The same figures then give the same file.
}


def _draw_panel(panel: Axes, rows: list[Figures], title: str, unit: str) -> None:
    for row in range(0, len(rows), 2):
        panel.axhspan(row - 0.5, row + 0.5, color=_BAND, linewidth=0, zorder=0)
    for place, (tool, style) in enumerate(_STYLES.items()):
        points = [(row[tool], height + _NUDGE * (place - 1.5)) for height, row in enumerate(rows) if tool in row]
        if points:
            panel.scatter(*zip(*points, strict=True), label=tool.strip("`"), **style)
    panel.set_xscale("log")
    panel.margins(x=0.08)
    panel.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    panel.xaxis.set_minor_locator(ticker.NullLocator())
    panel.set_title(title, loc="left", fontsize=11, fontweight="bold")
    panel.set_xlabel(f"← {unit}", color=_FAINT)
    panel.tick_params(axis="y", length=0, labelcolor=_INK)
    panel.spines[["top", "right", "left"]].set_visible(False)


def as_svg(by_model: dict[str, tuple[Figures, Figures, Figures]]) -> str:
    """Each model has its KL on photos, its KL on unlike images, and its latency as a share of float's."""
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure((10, 1.4 + 0.42 * len(by_model)), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.1, h_pad=0.08)
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for index, (panel, words) in enumerate(zip(panels, _PANELS, strict=True)):
            _draw_panel(panel, [figures[index] for figures in by_model.values()], *words)
        panels[0].set_yticks(range(len(by_model)), list(by_model))
        panels[0].set_ylim(len(by_model) - 0.5, -0.5)
        panels[-1].axvline(1, color=_FAINT, linestyle=":", linewidth=1, zorder=1)
        panels[-1].xaxis.set_major_locator(ticker.LogLocator(2))
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False, handletextpad=0.2)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
