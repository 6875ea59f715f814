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
    """One quantized layer in a `Report`.

    `alone_db` and `gain_db` are first-order estimates from a few samples. A quantizer between two layers counts for
    both layers. Below an opaque module, the estimates are for the outputs of the layer's own graph.
    """

    name: str
    """The layer's path in the model, as `overrides` takes it."""
    group: str
    """The ops that were fused into the layer, such as a conv, its BatchNorm and a ReLU."""
    precision: str
    """The formats of the weights and the input, such as `"w8a8"`."""
    weights: int
    """The number of weights."""
    snr_db: float
    """The SNR of the layer's output against the float model's. It includes the error of all earlier layers."""
    alone_db: float
    """The SNR that the model's outputs would have if only this layer were quantized."""
    gain_db: float
    """How far the outputs' SNR would rise if this layer's input, weights and output were not rounded."""
    size_bytes: int
    """The size of the weights at their bit width, with the scales and biases."""
    clipped: float
    """The share of the input's values that lay outside `input_range`."""
    input_range: tuple[float, float]
    """The clamp range of the input's quantizer, or (0, 0) if the input has no fixed range."""
    input_seen: tuple[float, float]
    """The least and the greatest value that reached the input's quantizer."""
    is_tied: bool = True
    """False if a pass pruned or rotated this output. `snr_db` then compares the layer with itself in float."""


@dataclass(frozen=True)
class OutputRow:
    """One float output in a `Report`, or one of the last float tensors before an argmax or a similar decision."""

    name: str
    """The output's name, as `output_kinds` takes it."""
    samples: int
    """The number of samples that were compared."""
    snr_db: float
    """The SNR. The signal is what varies between samples, and no sample counts for more than the median sample."""
    kl: float | None
    """The mean KL divergence from the float model, or None if the output cannot be logits."""
    agreement: float | None
    """The share of top-1 answers that equal the float model's, or None if the output cannot be logits."""
    cosine: float | None
    """The mean cosine similarity of each sample to the float model's. Values with a large offset are always near 1."""
    metrics: dict[str, float]
    """The mean of each function in the `metrics` that `report` was given."""
    values: int = field(repr=False)
    signal: float = field(repr=False)
    noise: float = field(repr=False)
    certainty: float | None = field(repr=False)
    """The KL divergence of the teacher's probabilities from even ones."""
    kind: str = "values"
    """`"values"`, `"classes"`, `"tokens"` or `"embedding"`."""
    worst_tenth_db: float = math.nan
    """The median SNR of the worst tenth of the samples."""
    parts: dict[str, float] = field(default_factory=dict)
    """The SNR of each part whose values are far smaller than the rest, by an index such as `[:, 4:7]`."""
    without_skip_db: float = math.nan
    """If the output is the model's input plus a residual: the SNR of the residual."""
    without_level_db: float = math.nan
    """If each row of values has a large mean of its own: the SNR with that mean subtracted."""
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
    """An output in a `Report` that follows an argmax, a top-k or a threshold."""

    name: str
    """The output's name."""
    samples: int
    """The number of samples that were compared."""
    changed: float
    """The share of answers that differ from the float model's, where 1 is as many as by chance."""
    at_least: float = field(repr=False)
    """`changed`, less two standard errors."""


@dataclass(frozen=True)
class Time:
    """How long one call takes, and in which runtime."""

    milliseconds: float
    runtime: str


@dataclass(frozen=True)
class FileRow:
    """A file that the command wrote."""

    name: str
    """The file's name. The folder is left out, since reports are passed on."""
    size_bytes: int
    """The file's size."""
    time: Time | None = None
    """The time of one call of the file."""
    float_time: Time | None = None
    """The time of one call of the float model."""
    timed_on: str = ""
    """The input and the threads, in words."""
    why_not_timed: str = ""
    """The reason, if `time` is None."""


@dataclass(frozen=True)
class Report:
    """How a student compares with its float model. `fxquant.report` makes it; print it, or call `save`."""

    layers: list[LayerRow]
    """A row for each quantized layer, in the order in which the layers run."""
    left_float: list[tuple[str, str]]
    """The name of each module or op that stays float, and the reason."""
    output_snr_db: float
    """The plain SNR of all outputs together, with each row of logits centred. Use it only to compare students of one
    model: offsets and outliers count fully, so it can hide a ruined output. The printed figure is `worst_db`."""
    quantized_share: float
    """The share of the weights in matrices, filters and embeddings that is quantized."""
    outputs: list[OutputRow]
    """A row for each float output."""
    model_bytes: int
    """The size of all the student's parameters, quantized or not. A file is larger by its graph."""
    float_model_bytes: int
    """The size of all the parameters in float32."""
    repairs: list[tuple[str, str, str]]
    """The layers that `quantize` widened, each with its precision and the reason."""
    model: str
    """The model's class name, or its name on the command line."""
    settings: str
    """The precisions and the target, in words."""
    data: str
    """The number and shape of the samples, in words."""
    decisions: list[DecisionRow] = field(default_factory=list)
    """A row for each output that follows an argmax, a top-k or a threshold."""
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
    """The files that the command wrote. It is empty for `fxquant.report`."""
    notes: list[str] = field(default_factory=list)
    """Further lines of the command's summary, such as the inputs that the files expect."""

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
        """The report as one HTML page with plots. The page needs no other file and runs no script."""
        return page.document(self._repr_html_(), f"Quantization report: {self.model or 'student'}")

    def to_json(self) -> str:
        """The report as JSON. A ratio that is not finite, because there was no noise or no data, is null."""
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
        """Write the report as `.json` or `.html`, by the suffix of `path`, and return the path."""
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
