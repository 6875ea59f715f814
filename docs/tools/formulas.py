"""Turns a `math` fence into MathML, which browsers draw with no script and no download."""

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig


def as_mathml(source: str, *_: object, **__: object) -> str:
    return f'<div class="formula">{convert(source, display="block")}</div>'


def on_config(config: MkDocsConfig) -> None:
    fence = {"name": "math", "class": "formula", "format": as_mathml}
    config.mdx_configs["pymdownx.superfences"] = {"custom_fences": [fence]}
