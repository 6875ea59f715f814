"""What a report holds. `tables.py` and `page.py` lay it out as text and as HTML."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fxquant.accuracy import page
from fxquant.accuracy.histograms import Histogram
from fxquant.accuracy.scoring import Scores
from fxquant.accuracy.tables import text_of
from fxquant.errors import ConfigError
from fxquant.files import staged

_FIRST_IN_JSON = ("verdict", "reason", "model", "settings", "files", "model_bytes", "float_model_bytes", "outputs")
_LAST_IN_JSON = ("left_float", "ranking", "layers")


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
    is_tied: bool = True
    """Whether the model has this output. If a pass pruned or rotated it, `snr_db` is against the layer's float form."""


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
    """Where the output is its input plus what the layers give: the signal to noise of what the layers give."""
    without_level_db: float = math.nan
    """Where each row of values has a level of its own: the signal to noise of the differences within rows."""
    with_offset_db: float = field(default=math.nan, repr=False)
    """`snr_db` if the offset that all samples share were signal."""
    fading_db: float = field(default=0.0, repr=False)
    """By how much the differences between samples fade on their way through the teacher."""
    lacks_positives: bool = field(default=False, repr=False)
    """Whether the output, or a part, holds probabilities that hardly move, as when these samples miss a rare class."""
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
class Time:
    milliseconds: float
    runtime: str


@dataclass(frozen=True)
class FileRow:
    name: str
    """Without its folder, since reports are passed on."""
    size_bytes: int
    time: Time | None = None
    float_time: Time | None = None
    timed_on: str = ""
    """The input and the threads, in words."""
    why_not_timed: str = ""


@dataclass(frozen=True)
class Report:
    layers: list[LayerRow]
    left_float: list[tuple[str, str]]
    """The name of each module or op that stays float, and the reason."""
    output_snr_db: float
    quantized_share: float
    """The share of all the matrices, filters and embeddings that the model reads."""
    outputs: list[OutputRow]
    model_bytes: int
    """The size of all the model's parameters, quantized or not."""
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
    """The share of `float_layers` in the multiply-adds of all conv and Linear layers."""
    histograms: list[Histogram] = field(default_factory=list)
    """What the HTML page draws of each quantized tensor. The text and the JSON leave them out."""
    scores: Scores | None = None
    """What `evaluate` gave when `quantize` made the student, if it had `max_drop`."""
    verdict: str = "none"
    """`"good"`, `"poor"` or `"ruined"`, by the limits that `quantize` uses, or `"none"` if nothing could be judged."""
    reason: str = ""
    """Why the verdict is not good."""
    files: list[FileRow] = field(default_factory=list)
    """What the command wrote."""
    notes: list[str] = field(default_factory=list)
    """Further lines of the summary, such as what the files take."""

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
        """The size of the quantized layers' codes, scales and biases."""
        return sum(row.size_bytes for row in self.layers)

    def __str__(self) -> str:
        return text_of(self, with_details=True)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def to_html(self) -> str:
        """One page that needs no other file and runs no script."""
        return page.document(self._repr_html_(), f"Quantization report: {self.model or 'student'}")

    def to_json(self) -> str:
        """A ratio that is not finite, because there was no noise or no data, is null."""
        fields = asdict(self)
        del fields["histograms"]
        fields["size_bytes"] = self.size_bytes
        fields["ranking"] = [row.name for row in self.ranking]
        fields["worst_db"] = self.worst_db
        last = {name: fields.pop(name) for name in _LAST_IN_JSON}
        fields = {name: fields.pop(name) for name in _FIRST_IN_JSON} | fields | last
        # Python writes NaN and Infinity, which are not JSON. Reading the text back turns them into None.
        finite = json.loads(json.dumps(fields), parse_constant=lambda _: None)
        return json.dumps(finite, indent=2)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON or HTML, as the suffix says."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".json", ".html", ".htm"):
            raise ConfigError(f"a report is saved as .json or .html, not as `{path}`")
        with staged(path) as draft:
            draft.write_text(self.to_json() if suffix == ".json" else self.to_html(), encoding="utf-8")
        return Path(path)


def least_db(rows: list[OutputRow]) -> float:
    """The lowest signal to noise of any output or part, with no allowance. It is NaN if there is none."""
    figures = []
    for row in rows:
        figures += [row.snr_db, row.without_skip_db, row.without_level_db, *row.parts.values()]
    return min((decibels for decibels in figures if not math.isnan(decibels)), default=math.nan)
