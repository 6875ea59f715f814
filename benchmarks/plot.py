"""Accuracy against latency, a panel for each model."""

from pathlib import Path

from matplotlib import ticker
from matplotlib.figure import Figure

Points = dict[str, tuple[float, float]]
"""Latency and KL divergence by tool."""

_STYLES = {
    "w8a8": ("fxquant", "*", "#d55e00", 220),
    "nncf": ("NNCF", "s", "#0072b2", 50),
    "quantize_static": ("quantize_static", "o", "#555555", 50),
    "quantize_static-reduce_range": ("quantize_static, reduce_range", "^", "#009e73", 50),
}


def draw(by_model: dict[str, Points], path: Path) -> None:
    figure = Figure((max(6, 2 * len(by_model)), 3.4), layout="constrained")
    panels = figure.subplots(1, len(by_model), sharey=True, squeeze=False)[0]
    handles = {}
    for panel, (model, points) in zip(panels, by_model.items(), strict=True):
        for tool, (label, marker, colour, size) in _STYLES.items():
            if tool in points:
                handles[label] = panel.scatter(*points[tool], size, colour, marker=marker)
        panel.axvline(1, color="#999999", linestyle=":")
        panel.set(yscale="log", xlim=(0, 1.15 * max(latency for latency, _ in points.values())))
        panel.set_title(Path(model).name.partition(".")[0], fontsize=10)
        panel.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    panels[0].set_ylabel("KL divergence from float")
    figure.supxlabel("latency in ONNX Runtime, as a share of float's", fontsize=10)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.savefig(path, metadata={"Date": None})
