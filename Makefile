PYTHON ?= python3
BIN := .venv/bin
ZOO ?= $(wildcard ../shared/cases/zoo.py)
OTHER_TEXT ?= /usr/share/games/fortunes/literature
LOW := w4a8 w4a8-thorough w4a8-mixed w4a4 w4a4-thorough w4a4-mixed w2a4-thorough w2a4-mixed

# On small CNNs, page faults otherwise take half of torch's time.
export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1

.PHONY: demo test test-slow test-oldest test-arm test-consumers test-beside-gpu lint docs zoo bench bench-8bit bench-speed bench-low bench-amct bench-float8 bench-torch bench-devices bench-models bench-language bench-folders bench-brevitas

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

bench: bench-8bit bench-speed bench-low bench-amct bench-float8 bench-torch bench-devices bench-models bench-language bench-folders bench-brevitas

bench-8bit: .venv/.bench
	$(BIN)/python -m benchmarks.accuracy --images "$$IMAGES" $(ARGS)

bench-speed: .venv/.bench
	$(BIN)/python -m benchmarks.making --images "$$IMAGES"
	$(BIN)/python -m benchmarks.choosing --images "$$IMAGES"
	$(BIN)/python -m benchmarks.calls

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

bench-devices: .venv/.bench
	for runtime in executorch litert qnn tensorrt; do $(BIN)/python -m benchmarks.$$runtime --images "$$IMAGES" || exit; done
	for name in executorch_text litert_text device_coverage; do $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.frames --images "$$IMAGES"

bench-models: .venv/.bench
	$(BIN)/python -m benchmarks.detection --images "$$IMAGES"
	for name in text speech experts memory; do $(BIN)/python -m benchmarks.$$name || exit; done

# OTHER_TEXT is prose unlike Python's help. LLAMA_CPP is the folder with llama.cpp's programs.
bench-language: .venv/.bench
	$(BIN)/python -m benchmarks.language --other "$(OTHER_TEXT)" $(if $(LLAMA_CPP),--llama-cpp "$(LLAMA_CPP)") $(ARGS)

bench-folders: .venv/.bench build/consumers/.ready
	PYTHONPATH=build/consumers/optimum $(BIN)/python -m benchmarks.folders
	PYTHONPATH=build/consumers/genai $(BIN)/python -m benchmarks.genai
	$(BIN)/python -m benchmarks.browser

bench-brevitas: .venv/.brevitas
	$(BIN)/python -m benchmarks.against_brevitas --images "$$IMAGES" --precision w8a8 --tools fast gptq \
		--models resnet18.a1_in1k mobilenetv2_100.ra_in1k efficientnet_b0.ra_in1k mobilenetv3_small_100.lamb_in1k $(ARGS)
	$(BIN)/python -m benchmarks.against_brevitas --images "$$IMAGES" $(ARGS)
	$(BIN)/python -m benchmarks.qat

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/oldest-onnxruntime: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ onnxruntime==1.18.0 "numpy<2"

# One stamp for each extra in pyproject.toml.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
