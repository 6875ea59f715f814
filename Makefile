PYTHON ?= python3
BIN := .venv/bin
ZOO ?= $(wildcard ../shared/cases/zoo.py)

.PHONY: demo test lint zoo bench

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(if $(IMAGES),--images "$$IMAGES")

test: .venv/.dev
	$(BIN)/pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

zoo: .venv/.dev
	$(BIN)/python -m benchmarks.zoo $(if $(ZOO),--zoo "$(ZOO)") $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks.rivals $(if $(IMAGES),--images "$$IMAGES") $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra in pyproject.toml.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
