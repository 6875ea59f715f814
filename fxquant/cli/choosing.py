"""`fxquant choose`."""

import argparse

from fxquant.choosing import compare_targets
from fxquant.choosing.candidates import targets_to_compare
from fxquant.choosing.folder import writable_folder
from fxquant.cli.describing import Description
from fxquant.cli.subjects import example_from, samples_of, subject_of
from fxquant.errors import ConfigError
from fxquant.graph.devices import own_device
from fxquant.targets import TARGETS


def choose(options: argparse.Namespace) -> None:
    """Quantize for each runtime that is installed, then time and score each file on this machine."""
    for name in options.targets or ():
        if name.strip().lower() not in TARGETS:
            usual = ", ".join(target.name for target in targets_to_compare(None))
            raise ConfigError(f"unknown target {name!r}: choose among {usual}")
    targets = targets_to_compare(options.targets)
    device = str(own_device(options.device))
    with writable_folder(options.output):  # The folder is tried before a model is loaded.
        subject = subject_of(options)
        if subject.onnx_options.get("kv_cache") or subject.has_decoder:
            raise ConfigError("choose writes no file with a KV cache; for a model that generates, use quantize")
        description = Description.of(subject, options)
        samples = samples_of(subject)
        example = example_from(samples[0], subject, device)
        comparison = compare_targets(
            subject.model.to(device),
            example,
            samples,
            options.output,
            targets=targets,
            threads=options.threads,
            precision=options.precision or "w8a8",
            effort=options.effort,
            overrides=dict(options.override),
            min_snr_db=options.min_snr_db,
            output_kinds=options.output_kind,
            checkpoint=options.checkpoint,
            preprocess=description.preprocess,
            labels=description.labels,
            **subject.onnx_options,
        )
    print(comparison, *description.input_lines(example, [row.path for row in comparison]), sep="\n")
    description.print_unknown_transform(subject)
