site_name: fxquant
site_dir: build/site
theme: {name: readthedocs, highlightjs: false}
validation: {anchors: warn, omitted_files: warn}
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_options: {warnings: false}
            show_root_heading: true
            show_source: false
            show_if_no_docstring: false
            merge_init_into_class: true
            heading_level: 3
nav:
  - index.md
  - Using:
      - quantizing.md
      - accuracy.md
      - schemes.md
      - training.md
      - reports.md
      - devices.md
      - streaming.md
      - deploying.md
      - choosing.md
      - frames.md
      - detectors.md
      - text.md
      - folders.md
      - text-files.md
      - grouped-weights.md
      - transformers.md
      - saving.md
      - distributed.md
      - command.md
      - float8.md
      - block-formats.md
      - amct.md
  - Extending:
      - capture.md
      - patterns.md
      - passes.md
      - lossy-passes.md
      - looking.md
      - targets.md
      - runtimes.md
      - adding-algorithms.md
      - own-quantizers.md
      - own-training.md
      - testing.md
  - Reference:
      - benchmarks.md
      - device-ops.md
      - limits.md
      - architecture.md
      - algorithms.md
      - api.md
      - contributing.md
      - changelog.md
