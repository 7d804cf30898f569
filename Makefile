ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

.PHONY: demo test mypy pytest test-full test-versions gpu
.PHONY: bench bench-rivals bench-peak bench-storage bench-presets docs site

demo: .venv/demo.installed
	$(BIN)/python -m examples.demo

# Python compiles only the modules that the tests import, and keeps them for their subprocesses.
test: PIP_FLAGS := --no-compile
test: export PYTHONDONTWRITEBYTECODE :=
test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(MAKE) -j2 mypy pytest

mypy: .venv/dev.installed
	$(BIN)/mypy

pytest: .venv/dev.installed
	$(BIN)/pytest -q -n auto --dist loadgroup

test-full: .venv/dev.installed
	$(BIN)/pytest -q -n auto -m full

# For example: make test-versions NOX="-s oldest" ARGS="-k trainer"
test-versions: .venv/versions.installed
	$(BIN)/nox $(NOX) -- $(ARGS)

# These install nothing: they use the torch and the Triton that $(PYTHON) has.
GPU_STEPS := gpu-kernels gpu-speed gpu-systems gpu-contract
FINDINGS ?= gpu_findings
.PHONY: $(GPU_STEPS)

gpu $(GPU_STEPS):
	PYTHONPATH="src:$$PYTHONPATH" $(PYTHON) -m benchmarks.gpu $(patsubst gpu-%,%,$(filter gpu-%,$@)) \
		--out "$(FINDINGS)" $(ARGS)

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.irregular
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.loop
	$(BIN)/python -m benchmarks.gradients

bench-rivals: .venv/bench.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks.speed --rivals

bench-peak: .venv/dev.installed
	$(BIN)/python -m benchmarks.peak

bench-storage: .venv/bench.installed
	$(BIN)/python -m benchmarks.drift
	$(BIN)/python -m benchmarks.slow_averages
	$(BIN)/python -m benchmarks.paging
	$(BIN)/python -m benchmarks.quality

bench-presets: .venv/dev.installed
	$(BIN)/python -m benchmarks.presets
	$(BIN)/python -m benchmarks.efficiency

site: .venv/dev.installed
	$(BIN)/mkdocs build

docs: .venv/dev.installed
	$(BIN)/python -m downslope.tools.reference > docs/algorithms.md
	$(BIN)/python -m downslope.tools.stub > src/downslope/_classes.pyi
	$(BIN)/python -m benchmarks.picture

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -c constraints.txt torch
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -c constraints.txt -e ".[$*]"
	echo $* > $@
