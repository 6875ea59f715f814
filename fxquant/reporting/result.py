"""A report, and its forms as text, JSON and HTML."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from tabulate import tabulate

from fxquant.errors import ConfigError
from fxquant.files import staged
from fxquant.reporting import page


@dataclass(frozen=True)
class LayerRow:
    name: str
    group: str
    precision: str
    weights: int
    snr_db: float
    """Signal to noise of the layer's output against the teacher's, with the error of all earlier layers in it."""
    alone_db: float
    """Signal to noise of the model's outputs when only this layer's input and weights are rounded."""
    size_bytes: int
    clipped: float
    """The share of its input's values that lay outside `input_range`."""
    input_range: tuple[float, float]
    input_seen: tuple[float, float]


@dataclass(frozen=True)
class Report:
    layers: list[LayerRow]
    left_float: list[tuple[str, str]]
    """Names and reasons."""
    output_snr_db: float
    quantized_share: float
    """Of the weights in conv and Linear layers that the model runs."""

    @property
    def ranking(self) -> list[LayerRow]:
        """The layers by the damage that each does alone, worst first."""
        return sorted(self.layers, key=lambda row: math.inf if math.isnan(row.alone_db) else row.alone_db)

    @property
    def size_bytes(self) -> int:
        """Of the quantized layers' codes, steps and biases."""
        return sum(row.size_bytes for row in self.layers)

    def _summary(self) -> str:
        return (
            f"{self.quantized_share:.1%} of conv and Linear weights quantized, to {self.size_bytes / 1e3:,.1f} kB "
            f"from {4 * sum(row.weights for row in self.layers) / 1e3:,.1f} kB; output SNR {self.output_snr_db:.1f} dB"
        )

    def _tables(self, style: str) -> list[str]:
        ranks = {row.name: rank for rank, row in enumerate(self.ranking, 1)}
        headers = ("layer", "group", "precision", "weights", "bytes", "clipped", "SNR (dB)", "alone (dB)", "rank")
        rows = [
            (
                *(row.name, row.group, row.precision, f"{row.weights:,}", f"{row.size_bytes:,}", f"{row.clipped:.3%}"),
                *(f"{row.snr_db:.1f}", f"{row.alone_db:.1f}", ranks[row.name]),
            )
            for row in self.layers
        ]
        alignment = ("left",) * 3 + ("right",) * 6 if rows else None
        tables = [tabulate(rows, headers, style, disable_numparse=True, colalign=alignment)]
        if self.left_float:
            tables.append(tabulate(self.left_float, ("left float", "reason"), style, disable_numparse=True))
        return tables

    def __str__(self) -> str:
        return "\n\n".join([*self._tables("simple"), self._summary()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        names, ranked = [row.name for row in self.layers], self.ranking
        depth = page.Series("signal to noise", [(0, row.snr_db) for row in self.layers])
        alone = page.Series("signal to noise", [(0, row.alone_db) for row in ranked])
        seen = page.Series("values seen", [row.input_seen for row in self.layers])
        covered = page.Series("range", [row.input_range for row in self.layers])
        plots = [
            page.plot("Error along the depth", "Each layer's output against the teacher's, in dB.", names, [depth]),
            page.plot(
                "Sensitivity",
                "The model's outputs with one layer rounded, in dB. The shortest bar does the most damage.",
                [row.name for row in ranked],
                [alone],
            ),
            page.plot(
                "Ranges",
                "Each layer's input: its range in blue over the values seen in orange, each row to its own scale.",
                names,
                [seen, covered],
            ),
        ]
        return page.fragment(self._summary(), plots, self._tables("html"))

    def to_html(self) -> str:
        """One page that needs no other file and runs no script."""
        return page.document(self._repr_html_())

    def to_json(self) -> str:
        """A ratio that is not finite, because there was no noise or no data, is null."""
        fields = asdict(self) | {"size_bytes": self.size_bytes, "ranking": [row.name for row in self.ranking]}
        return json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None), indent=2)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON or HTML, as the suffix says."""
        form = {".json": self.to_json, ".html": self.to_html, ".htm": self.to_html}.get(Path(path).suffix.lower())
        if form is None:
            raise ConfigError(f"a report is saved as .json or .html, not as `{path}`")
        with staged(path) as draft:
            draft.write_text(form(), encoding="utf-8")
        return Path(path)
