PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench bench-storage docs

demo: .venv/demo.installed
	$(BIN)/python -m examples.demo

test: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.startup

bench-storage: .venv/dev.installed
	$(BIN)/python -m benchmarks.drift
	$(BIN)/python -m benchmarks.paging
	$(BIN)/python -m benchmarks.quality

docs: .venv/dev.installed
	$(BIN)/python -m downslope.reference > docs/algorithms.md

.venv/%.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[$*]'
	touch $@
