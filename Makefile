PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full gpu bench bench-rivals bench-storage bench-presets docs site

demo: .venv/demo.installed
	$(BIN)/python -m examples.demo

test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --dist loadgroup

test-full: .venv/dev.installed
	$(BIN)/pytest -q -n auto -m full

# This one installs nothing: it uses the torch and the Triton that $(PYTHON) has.
gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -q tests/backends/test_gpu.py
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.loop

bench-rivals: .venv/bench.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks.speed --rivals

bench-storage: .venv/dev.installed
	$(BIN)/python -m benchmarks.drift
	$(BIN)/python -m benchmarks.paging
	$(BIN)/python -m benchmarks.quality

bench-presets: .venv/dev.installed
	$(BIN)/python -m benchmarks.presets

site: .venv/dev.installed
	$(BIN)/mkdocs build

docs: .venv/dev.installed
	$(BIN)/python -m downslope.tools.reference > docs/algorithms.md
	$(BIN)/python -m downslope.tools.stub > src/downslope/_classes.pyi
	$(BIN)/python -m benchmarks.picture

.venv/%.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[$*]'
	touch $@
