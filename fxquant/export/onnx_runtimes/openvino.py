"""Checks in OpenVINO, where that is installed."""

import importlib.util
from pathlib import Path

from fxquant.export.isolation import Session, worker
from fxquant.export.job import ExportJob, Run


def verify(job: ExportJob, path: Path) -> None:
    if importlib.util.find_spec("openvino"):
        job.verify(lambda: load(path), "OpenVINO", closely=False)


def load(path: Path) -> Run:
    return Session(worker.load_in_openvino, path).on_tensors
