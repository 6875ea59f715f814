"""`fxquant inspect`."""

import argparse

from tabulate import tabulate

import fxquant as fq
from fxquant.cli.files import target_for
from fxquant.cli.subjects import subject_of
from fxquant.passes import Distill, Equalize, Repair


def inspect(options: argparse.Namespace) -> None:
    """List the groups that would be quantized, and what would stay float and why."""
    subject = subject_of(options)
    (example,) = subject.batches
    recipe = fq.recipe(example, options.precision, target_for((), options.target), overrides=dict(options.override))
    graph = fq.capture(subject.model, example)
    groups = [(match.kind, ", ".join(match.names)) for match in fq.find_groups(graph)]
    print(tabulate(groups, ("group", "modules"), disable_numparse=True), end="\n\n")
    student = recipe.without(Equalize, Distill, Repair)(graph)
    report = fq.report(subject.model, student, example)
    if report.left_float:
        print(tabulate(report.left_float, ("left float", "reason"), disable_numparse=True), end="\n\n")
    print(f"{len(groups)} groups; {report.quantized_share:.1%} of the weights would be quantized")
