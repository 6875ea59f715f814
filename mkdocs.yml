site_name: fxquant
site_dir: build/site
use_directory_urls: false
exclude_docs: tools/
hooks: [docs/tools/formulas.py]
extra_css: [style/manual.css]
theme:
  name: material
  font: false  # The site then loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
validation: {anchors: warn, omitted_files: warn}
markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warnings: false}
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 100
            merge_init_into_class: true
            heading_level: 3
nav:
  - Start:
      - index.md
      - install.md
      - Tutorials:
          - tutorials/first-file.md
          - tutorials/own-rule.md
          - tutorials/qat.md
      - Coming from:
          - torch.fx: coming-from/torch-fx.md
          - PT2E: coming-from/pt2e.md
          - Brevitas: coming-from/brevitas.md
          - ONNX Runtime: coming-from/onnxruntime.md
          - AMCT: coming-from/amct.md
  - How to:
      - Quantize:
          - how-to/data.md
          - how-to/precision.md
          - how-to/report.md
          - how-to/accuracy.md
          - how-to/training.md
          - how-to/saving.md
          - how-to/gpu.md
          - how-to/small-floats.md
      - Deploy:
          - how-to/onnx.md
          - how-to/torch-files.md
          - how-to/phones.md
          - how-to/npus.md
          - how-to/choose-runtime.md
          - how-to/frames.md
          - how-to/folders.md
      - Kinds of model:
          - how-to/text-models.md
          - how-to/language-models.md
          - how-to/text-files.md
          - how-to/detectors.md
          - how-to/streaming.md
  - Extend:
      - Graphs:
          - extending/rules.md
          - extending/passes.md
          - extending/lossy-passes.md
          - extending/testing.md
          - extending/pictures.md
      - Methods:
          - extending/algorithm.md
          - extending/quantizer.md
          - extending/block-training.md
      - Runtimes:
          - extending/target.md
          - extending/runtime.md
  - Concepts:
      - concepts/capture.md
      - concepts/students.md
      - concepts/targets.md
      - concepts/judge.md
      - concepts/glossary.md
  - Reference:
      - reference/api.md
      - reference/api-graphs.md
      - reference/api-methods.md
      - reference/command.md
      - reference/patterns.md
      - reference/ops.md
      - reference/files.md
      - reference/saved-students.md
      - reference/limits.md
  - troubleshooting.md
  - benchmarks.md
  - Project:
      - architecture.md
      - contributing.md
      - Changelog: changelog.md
