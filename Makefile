PYTHON ?= python3
BIN := .venv/bin
ZOO ?= $(wildcard ../shared/cases/zoo.py)
LOW := w8a8 w4a8 w4a8-thorough w4a4-thorough w2a4-thorough w4a4-thorough-inputs w2a4-thorough-inputs mixed4 mixed5.4 w8a8-tenfold

.PHONY: demo test lint docs zoo bench bench-8bit bench-low bench-amct bench-float8 bench-torch

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(if $(IMAGES),--images "$$IMAGES")

test: .venv/.dev
	$(BIN)/pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict --quiet

zoo: .venv/.dev
	$(BIN)/python -m benchmarks.zoo $(if $(ZOO),--zoo "$(ZOO)") $(ARGS)

bench: bench-8bit bench-low bench-amct bench-float8 bench-torch

bench-8bit: .venv/.bench
	$(BIN)/python -m benchmarks.accuracy --images "$$IMAGES" $(ARGS)

bench-low: .venv/.bench
	$(BIN)/python -m benchmarks.accuracy --images "$$IMAGES" --models resnet18.a1_in1k mobilenetv2_100.ra_in1k \
		--plot build/bench/low.svg --rivals --settings $(LOW) $(ARGS)

bench-amct: .venv/.bench
	$(BIN)/python -m benchmarks.amct --images "$$IMAGES"

bench-float8: .venv/.bench
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.float8 --images "$$IMAGES"

bench-torch: .venv/.bench
	$(BIN)/python -m benchmarks.torch_files --images "$$IMAGES"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra in pyproject.toml.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
