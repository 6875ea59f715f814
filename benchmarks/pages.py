"""Writes tables between their markers in the manual."""

import platform
import re
from pathlib import Path

from benchmarks.steps import version_of

_PACKAGES = (
    *("torch", "onnxruntime", "openvino", "ai-edge-litert", "executorch", "onnxruntime-genai", "optimum"),
    *("nncf", "brevitas", "torchao", "ai-edge-quantizer"),
)


def markdown(headers: list[str], rows: list[list[str]]) -> str:
    head, *body = ("| " + " | ".join(row) + " |" for row in (headers, *rows))
    return "\n".join([head, "|---" * len(headers) + "|", *body])


def write(page: Path, name: str, text: str) -> None:
    """Replaces what stands between `<!-- table: NAME -->` and `<!-- end -->`."""
    start, end = f"<!-- table: {name} -->", "<!-- end -->"
    between = re.compile(f"{re.escape(start)}(?:(?!<!-- table:).)*?{end}", re.DOTALL)
    changed, count = between.subn(lambda _: f"{start}\n\n{text}\n\n{end}", page.read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page} must hold `{start}` once, with `{end}` after it")
    page.write_text(changed, "utf-8")


def machine(tools: Path) -> str:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    flags = facts.get("flags", "").split()
    processor = facts.get("model name", platform.machine())
    if "avx2" in flags:
        width = "AVX-512" if "avx512f" in flags else "AVX2"
        has_vnni = "avx512_vnni" in flags or "avx_vnni" in flags
        processor += f" ({width}, {'with' if has_vnni else 'without'} VNNI)"
    versions = {name: version_of(name, tools) for name in _PACKAGES}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version != "missing")
    return f"Measured on: {processor}, Python {platform.python_version()}, {listed}."
