"""All that a folder holds beside its ONNX files: configs, the tokenizer, and the steps of sentence-transformers.

They are written so that transformers 4, which Optimum needs, and transformers.js read them too.
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from fxquant.errors import ConfigError, ExportError, summary
from fxquant.tracing.source_lines import warn

# The keys under which the libraries note where a model was loaded from.
_ORIGIN_SUFFIXES = ("name_or_path", "_file", "_dir", "_path")
_ORIGIN_KEYS = ("is_local", "local_files_only")
_LOADERS = (
    ("processor", "AutoProcessor"),
    ("processor", "AutoImageProcessor"),
    ("processor", "AutoFeatureExtractor"),
    ("tokenizer", "AutoTokenizer"),
)
_SENTENCE_SETTINGS = "sentence_bert_config.json"
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_FILES_OF_KIND = {"Pooling": ("config.json",), "Normalize": ()}  # The hub is not asked for files that these never have.


class Origin:
    """The folder that a model was loaded from, or its name on the hub."""

    def __init__(self, config: Any) -> None:
        import huggingface_hub

        self.unanswered: list[str] = []
        """The files of which neither the hub nor its cache said whether they exist."""
        self._revision = getattr(config, "_commit_hash", None)
        self.name = str(config.name_or_path)
        if not self.name or Path(self.name).is_dir():
            return
        # A folder that is gone must not be taken for a stranger's model of that name.
        cached = None
        with suppress(ValueError):
            files = ("config.json", "modules.json")
            cached = [huggingface_hub.try_to_load_from_cache(self.name, x, revision=self._revision) for x in files]
        if not cached or not any(isinstance(path, str) for path in cached):
            self.name = ""

    def file(self, name: str) -> Path | None:
        """One of the model's files, or None if it has no such file."""
        import huggingface_hub

        if not self.name or Path(self.name).is_dir():
            path = Path(self.name, name)
            return path if self.name and path.is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self._revision))
        except huggingface_hub.errors.LocalEntryNotFoundError:
            known = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if known is None:
                self.unanswered.append(name)
        except huggingface_hub.errors.EntryNotFoundError:
            pass
        return None


class Preprocessors:
    """What turns texts, sounds or pictures into the model's inputs.

    Attributes:
        tokenizer: or None.
        extractor: an image processor or a feature extractor, or None.
    """

    def __init__(self, given: Any, origin: Origin, needs_tokenizer: bool, needs_extractor: bool) -> None:
        self.tokenizer: Any = None
        self.extractor: Any = None
        self._processor_class: str | None = None
        self._needs = {"tokenizer": needs_tokenizer, "processor": needs_extractor}
        if isinstance(given, (str, os.PathLike)):
            problem = self._load(os.path.expanduser(given))
            if self._missing() and self.tokenizer is None and self.extractor is None:
                raise ConfigError(f"cannot load a {self._missing()[0]} from `{given}`: {problem}")
        elif hasattr(given, "save_pretrained"):
            self._take(given)
        elif given is not None:
            raise ConfigError(f"tokenizer must be a tokenizer, a processor or a model's name, not {given!r:.60}")
        if origin.name:
            self._load(origin.name)
        if missing := self._missing():
            warn(
                f"the folder has no {' or '.join(missing)}, since none was saved with the model; pass it as `tokenizer`"
            )

    def _missing(self) -> list[str]:
        parts = {"tokenizer": self.tokenizer, "processor": self.extractor}
        return [name for name, part in parts.items() if self._needs[name] and part is None]

    def _load(self, name: str) -> str:
        """Load the parts that are missing. Returns what stood in the way. Code from the hub never runs."""
        import transformers

        problem = "it has none"
        for part, loader in _LOADERS:
            if part in self._missing():
                try:
                    self._take(getattr(transformers, loader).from_pretrained(name, trust_remote_code=False))
                except Exception as error:
                    problem = summary(error)
        return problem

    def _take(self, given: Any) -> None:
        import transformers

        if isinstance(given, transformers.ProcessorMixin):
            self._processor_class = self._processor_class or type(given).__name__
            for name in ("tokenizer", "image_processor", "feature_extractor"):
                if vars(given).get(name) is not None:
                    self._take(vars(given)[name])
        elif isinstance(given, transformers.PreTrainedTokenizerBase):
            # Where there are no files, transformers makes up a tokenizer that knows no word.
            if self.tokenizer is None and len(given) > len(given.all_special_ids):
                self.tokenizer = given
        elif self.extractor is None:
            self.extractor = given

    def sizes_vary(self) -> bool:
        """Whether pictures of other shapes come out in other sizes."""
        from PIL import Image

        if "pixel_values" not in getattr(self.extractor, "model_input_names", ()):
            return False
        pictures = [Image.new("RGB", size) for size in ((96, 64), (64, 128))]
        return len({self.extractor(each, return_tensors="pt")["pixel_values"].shape for each in pictures}) > 1

    def save(self, folder: Path) -> None:
        """Each part is saved alone. A processor would nest its extractor's settings, where older tools miss them."""
        if self.extractor is not None:
            self.extractor.save_pretrained(folder)
            if self._processor_class:
                update_json(folder / "preprocessor_config.json", {"processor_class": self._processor_class})
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder, save_jinja_files=False)  # transformers.js reads no such file.
            _make_portable(folder / "tokenizer_config.json")
            if (folder / "tokenizer.json").exists():
                # A tokenizer remembers the lengths of its last call, which other tools would apply to every text.
                update_json(folder / "tokenizer.json", {"truncation": None, "padding": None})
            else:
                warn(
                    f"a {type(self.tokenizer).__name__} writes no tokenizer.json, so transformers.js and "
                    "onnxruntime-genai cannot load the folder's tokenizer. Optimum and sentence-transformers can"
                )


def _make_portable(tokenizer_config: Path) -> None:
    """transformers 5 has renamed a class and a setting, and still reads the old names."""
    settings = read_json(tokenizer_config)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(tokenizer_config, settings)


def save_configs(folder: Path, config: Any, generation_config: Any) -> None:
    # A tool in another language does not know the defaults that `save_pretrained` would leave out.
    settings = json.loads(config.to_json_string(use_diff=False)) | json.loads(config.to_json_string())
    write_json(folder / "config.json", settings)
    if generation_config is not None:
        write_json(folder / "generation_config.json", json.loads(generation_config.to_json_string()))


def copy_sentence_modules(folder: Path, origin: Origin) -> None:
    """The pooling and any later steps, which sentence-transformers runs on the file's `last_hidden_state`."""
    if listing := origin.file("modules.json"):
        _copy_listed(folder, origin, listing)
    if origin.unanswered:
        names = ", ".join(origin.unanswered)
        warn(f"the hub did not say whether `{origin.name}` has {names}; sentence-transformers would read that")


def _copy_listed(folder: Path, origin: Origin, listing: Path) -> None:
    modules = read_json(listing)
    paths = [PurePosixPath(module["path"]) for module in modules]
    if any(path.is_absolute() or ".." in path.parts or set(str(path)) & set("\\:") for path in paths):
        raise ExportError("the model's modules.json names a path outside its folder")
    copies = {}
    for module, path in zip(modules[1:], paths[1:], strict=True):
        for name in _FILES_OF_KIND.get(module["type"].rpartition(".")[2], _MODULE_FILES):
            copies[str(path / name)] = path / name
    copies[str(paths[0] / _SENTENCE_SETTINGS)] = PurePosixPath(_SENTENCE_SETTINGS)
    copies["config_sentence_transformers.json"] = PurePosixPath("config_sentence_transformers.json")
    for path in paths[1:]:
        (folder / path).mkdir(parents=True, exist_ok=True)
    for name, destination in copies.items():
        if source := origin.file(name):
            shutil.copyfile(source, folder / destination)
    modules[0]["path"] = ""  # The transformer lies at the top of the folder, wherever it lay before.
    write_json(folder / "modules.json", modules)


def remove_origins(folder: Path) -> None:
    """Drop each setting that says where something was loaded from."""
    for file in folder.rglob("*config*.json"):
        write_json(file, _without_origins(read_json(file)))


def _without_origins(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_origins(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {key: _without_origins(each) for key, each in value.items() if not _is_origin(key, each)}


def _is_origin(key: str, value: Any) -> bool:
    if key in _ORIGIN_KEYS:
        return True
    # A label's id is a number, so a label such as `bike_path` stays.
    return isinstance(value, str) and (key.endswith(_ORIGIN_SUFFIXES) or _is_local_path(value))


def _is_local_path(text: str) -> bool:
    """Labels such as `/m/09x0r` look like paths too, but lie in no folder of this machine's."""
    path = Path(os.path.expanduser(text)) if "\0" not in text else Path()
    return path.is_absolute() and len(path.parts) > 2 and os.path.isdir(Path(*path.parts[:2]))


def read_json(file: Path) -> Any:
    return json.loads(file.read_bytes())


def write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8")


def update_json(file: Path, settings: dict[str, Any]) -> None:
    write_json(file, read_json(file) | settings)
