"""A report, and its forms as text, JSON and HTML."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tabulate import tabulate

from fxquant.accuracy import page
from fxquant.errors import ConfigError
from fxquant.files import staged

_MOST_LISTED = 8


@dataclass(frozen=True)
class LayerRow:
    name: str
    group: str
    precision: str
    weights: int
    snr_db: float
    """Signal to noise of the layer's output against the teacher's, with the error of all earlier layers in it."""
    alone_db: float
    """Signal to noise of the model's outputs if this layer's share of the noise were all of it."""
    gain_db: float
    """By how much the outputs would gain if this layer's input, weights and output were not rounded."""
    size_bytes: int
    clipped: float
    """The share of its input's values that lay outside `input_range`."""
    input_range: tuple[float, float]
    input_seen: tuple[float, float]


@dataclass(frozen=True)
class OutputRow:
    name: str
    samples: int
    snr_db: float
    """Signal to noise. The signal is what varies between samples, and none counts for more than a typical one."""
    kl: float | None
    """If the output may be logits: the mean KL divergence from the teacher's, and how often the first choices agree."""
    agreement: float | None
    cosine: float | None
    """The mean similarity of each sample to the teacher's, as for embeddings."""
    metrics: dict[str, float]
    values: int = field(repr=False)
    signal: float = field(repr=False)
    noise: float = field(repr=False)
    certainty: float | None = field(repr=False)
    """The KL divergence of the teacher's probabilities from even ones."""
    kind: str = "values"
    worst_tenth_db: float = math.nan
    """Signal to noise of the middle one among the worst tenth of the samples."""
    parts: dict[str, float] = field(default_factory=dict)
    """By an index such as `[:, 4:7]`: the signal to noise of each part that is far quieter than the rest."""
    without_skip_db: float = math.nan
    """Where the output is its input plus what the layers give: the signal to noise of the latter."""
    without_level_db: float = math.nan
    """Where each row of values has a level of its own: the signal to noise of the differences within rows."""
    with_offset_db: float = field(default=math.nan, repr=False)
    """`snr_db` if the offset that all samples share were signal."""
    fading_db: float = field(default=0.0, repr=False)
    """By how much the differences between samples fade on their way through the teacher."""
    lacks_positives: bool = field(default=False, repr=False)
    """Whether it, or a part, holds probabilities that hardly move, as when these samples miss a rare class."""
    may_be_logits: bool = field(default=True, repr=False)
    """Whether the teacher's values have the spread of logits, and differing first choices."""


@dataclass(frozen=True)
class DecisionRow:
    name: str
    samples: int
    changed: float
    """The share of its answers that differ from the teacher's, where 1 is as many as by chance."""
    at_least: float = field(repr=False)
    """`changed`, less two standard errors."""


@dataclass(frozen=True)
class Report:
    layers: list[LayerRow]
    left_float: list[tuple[str, str]]
    """Names and reasons."""
    output_snr_db: float
    quantized_share: float
    """Of all the matrices, filters and embeddings that the model reads."""
    outputs: list[OutputRow]
    model_bytes: int
    """Of all the model's parameters, quantized or not."""
    float_model_bytes: int
    repairs: list[tuple[str, str, str]]
    """The layers that `quantize` widened, each with its precision and the reason."""
    model: str
    settings: str
    data: str
    decisions: list[DecisionRow] = field(default_factory=list)
    float_layers: list[str] = field(default_factory=list)
    """The layers whose products are computed in float, whether or not their weights are stored as integers."""
    float_work: float = 0.0
    """Their share of the multiply-adds of all conv and Linear layers."""

    @property
    def worst_db(self) -> float:
        """The least `snr_db` of any output, or of any part of one."""
        return least_db(self.outputs)

    @property
    def ranking(self) -> list[LayerRow]:
        """The layers by their share of the noise, worst first."""
        return sorted(self.layers, key=lambda row: math.inf if math.isnan(row.alone_db) else row.alone_db)

    @property
    def size_bytes(self) -> int:
        """Of the quantized layers' codes, scales and biases."""
        return sum(row.size_bytes for row in self.layers)

    def _summary(self) -> str:
        lines = [
            f"{self.model or 'The student'}: {self.settings}",
            f"Its parameters take {_size(self.model_bytes)}, from {_size(self.float_model_bytes)}; "
            f"{self.quantized_share:.1%} of its weights are quantized",
        ]
        if self.float_layers:
            lines.append(f"In float: {listed(self.float_layers)}, with {self.float_work:.1%} of the multiply-adds")
        lines.append(f"Scored on {self.data}; output SNR {self.worst_db:.1f} dB")
        tenths = [row.worst_tenth_db for row in self.outputs if row.worst_tenth_db < self.worst_db]
        if tenths:
            lines[-1] += f", and {min(tenths):.1f} dB on the worst tenth of the samples"
        return "\n".join(lines)

    def _tables(self, style: str) -> list[str]:
        ranks = {row.name: rank for rank, row in enumerate(self.ranking, 1)}
        headers = (
            "layer",
            "group",
            "precision",
            "weights",
            "bytes",
            "clipped",
            "SNR (dB)",
            "gain if widened (dB)",
            "rank",
        )
        rows = [
            (
                *(row.name, row.group, row.precision, f"{row.weights:,}", f"{row.size_bytes:,}", f"{row.clipped:.3%}"),
                *(f"{row.snr_db:.1f}", f"{row.gain_db:.1f}", ranks[row.name]),
            )
            for row in self.layers
        ]
        alignment = ("left",) * 3 + ("right",) * 6 if rows else None
        tables = [tabulate(rows, headers, style, disable_numparse=True, colalign=alignment)]
        if self.repairs:
            tables.append(tabulate(self.repairs, ("widened", "to", "because"), style, disable_numparse=True))
        if self.left_float:
            tables.append(tabulate(self.left_float, ("left float", "reason"), style, disable_numparse=True))
        outputs = [cells for row in self.outputs for cells in _cells(row)]
        tables.append(tabulate(outputs, "keys", style, disable_numparse=True))
        if self.decisions:
            changes = [(row.name, f"{row.changed:.1%}") for row in self.decisions]
            tables.append(tabulate(changes, ("decision", "answers changed"), style, disable_numparse=True))
        return tables

    def __str__(self) -> str:
        return "\n\n".join([*self._tables("simple"), self._summary()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        names, ranked = [row.name for row in self.layers], self.ranking
        depth = page.Series("signal to noise", [(0, row.snr_db) for row in self.layers])
        alone = page.Series("gain", [(0, row.gain_db) for row in ranked])
        seen = page.Series("values seen", [row.input_seen for row in self.layers])
        covered = page.Series("range", [row.input_range for row in self.layers])
        plots = [
            page.plot("Error along the depth", "Each layer's output against the teacher's, in dB.", names, [depth]),
            page.plot(
                "Sensitivity",
                "What the outputs would gain, in dB, if one layer were widened.",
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
        return page.fragment(self._summary().split("\n"), plots, self._tables("html"))

    def to_html(self) -> str:
        """One page that needs no other file and runs no script."""
        return page.document(self._repr_html_(), f"Quantization report: {self.model or 'student'}")

    def to_json(self) -> str:
        """A ratio that is not finite, because there was no noise or no data, is null."""
        fields = asdict(self) | {"size_bytes": self.size_bytes, "ranking": [row.name for row in self.ranking]}
        fields["worst_db"] = self.worst_db
        return json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None), indent=2)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON or HTML, as the suffix says."""
        form = {".json": self.to_json, ".html": self.to_html, ".htm": self.to_html}.get(Path(path).suffix.lower())
        if form is None:
            raise ConfigError(f"a report is saved as .json or .html, not as `{path}`")
        with staged(path) as draft:
            draft.write_text(form(), encoding="utf-8")
        return Path(path)


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def least_db(rows: list[OutputRow]) -> float:
    figures = (
        decibels
        for row in rows
        for decibels in (row.snr_db, row.without_skip_db, row.without_level_db, *row.parts.values())
    )
    return min((decibels for decibels in figures if not math.isnan(decibels)), default=math.nan)


def listed(names: list[str]) -> str:
    text = ", ".join(f"`{name}`" for name in names[:_MOST_LISTED])
    return f"{text} and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else text


def _cells(row: OutputRow) -> list[dict[str, str]]:
    """A line for the output, with the measures that suit its kind, and a line for each of its parts."""
    figures = {"SNR (dB)": (row.snr_db, ".1f"), "worst tenth (dB)": (row.worst_tenth_db, ".1f")}
    if row.kl is not None and row.agreement is not None:
        doubt = ", if logits" if row.kind == "values" else ""
        figures |= {f"KL{doubt}": (row.kl, ".4f"), f"agreement{doubt}": (row.agreement, ".1%")}
    if row.cosine is not None and row.kind in ("values", "embedding"):
        figures["cosine"] = (row.cosine, ".5f")
    figures |= {name: (x, ".4g") for name, x in row.metrics.items()}
    whole = {"output": row.name, "kind": row.kind} | {name: format(*figure) for name, figure in figures.items()}
    others = {" without its skip path": row.without_skip_db, " without each row's level": row.without_level_db}
    parts = row.parts | {label: db for label, db in others.items() if not math.isnan(db)}
    return [whole, *({"output": row.name + label, "SNR (dB)": f"{db:.1f}"} for label, db in parts.items())]
