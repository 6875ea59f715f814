PYTHON ?= python3
BIN := .venv/bin
ZOO ?= $(wildcard ../shared/cases/zoo.py)

# On small CNNs, page faults otherwise take half of torch's time.
export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1

.PHONY: demo test test-slow test-oldest test-arm test-consumers test-beside-gpu lint docs zoo bench

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(if $(IMAGES),--images "$$IMAGES")

test: .venv/.dev .venv/oldest-onnxruntime
	$(BIN)/pytest -q -n 2 -m "not slow and not runtime"

test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "slow or runtime"

# With every dependency at its lower bound, in an environment of its own.
test-oldest:
	$(PYTHON) -m venv build/oldest
	$(PYTHON) tests/lower_bounds.py > build/oldest/bounds.txt
	build/oldest/bin/pip install --quiet --constraint build/oldest/bounds.txt --editable ".[tests]"
	build/oldest/bin/pytest -q -n 2

# The documented way to install beside onnxruntime-gpu, in an environment of its own. It needs no GPU.
test-beside-gpu:
	$(PYTHON) -m venv --clear build/beside-gpu
	build/beside-gpu/bin/pip install --quiet onnxruntime-gpu
	build/beside-gpu/bin/pip install --quiet ./packaging/keep-onnxruntime-gpu .
	build/beside-gpu/bin/pip install --quiet --upgrade onnxruntime
	build/beside-gpu/bin/pip check
	build/beside-gpu/bin/python -P tests/beside_gpu_runtime.py

# The default ONNX file on emulated ARM CPUs. The set-up needs Debian's apt.
test-arm: .venv/.dev build/arm/.ready
	$(BIN)/pytest -q tests/arm/emulated.py

build/arm/.ready: tests/arm/set_up.sh | .venv/.dev
	tests/arm/set_up.sh $(@D) $(BIN)/pip
	touch $@

# Exported folders in Optimum, sentence-transformers, onnxruntime-genai and transformers.js. The last needs Node and npm.
test-consumers: .venv/.dev build/consumers/.ready
	$(BIN)/pytest -q tests/consumers/folders.py

build/consumers/.ready: tests/consumers/set_up.sh | .venv/.dev
	tests/consumers/set_up.sh $(@D) $(BIN)/pip
	touch $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict --quiet

zoo: .venv/.dev
	$(BIN)/python -m benchmarks.zoo $(if $(ZOO),--zoo "$(ZOO)") $(ARGS)

# The rivals need older packages than the tests do, so the benchmarks have an environment of their own.
bench: build/bench-env/.ready build/consumers/.ready build/consumers/litert-torch
	build/bench-env/bin/python -m benchmarks --images "$$IMAGES" $(ARGS)

build/bench-env/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[bench,brevitas]"
	touch $@

# With its own bounds, litert-torch would replace packages that ONNX needs.
build/consumers/litert-torch: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ litert-torch==0.10.0 litert-converter==0.5.0 jax==0.10.2 jaxlib==0.10.2 \
		xdsl==0.28.0 jaxtyping lark multipledispatch opt_einsum ordered-set wadler_lindig

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/oldest-onnxruntime: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime==1.18.0 "numpy<2"

# One stamp for each extra in pyproject.toml.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
