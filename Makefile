PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# A command to put before everything that starts Ray, such as one that gives it a network of its own.
ISOLATE ?=
# Two processes, each with one thread. A file's tests stay together, since they share clusters and runs.
SIDE_BY_SIDE ?= --numprocesses 2 --dist loadfile

.PHONY: setup demo test test-workflows test-faults gpu-check gpu-bench lint bench docs

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q orchestrator
	touch $@

demo: setup
	$(BIN)/python jobs/draw_shapes.py runs/demo-data
	$(ISOLATE) $(BIN)/orchestrator train jobs/demo.yaml

test: setup
	$(ISOLATE) $(BIN)/pytest -q $(SIDE_BY_SIDE)

test-workflows: setup
	$(ISOLATE) $(BIN)/pytest -q tests/workflows

test-faults: setup
	$(ISOLATE) $(BIN)/pytest -q tests/faults

# These install nothing, so that they work without a network. Without .venv they take the Python that is there.
GPU = $(ISOLATE) $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON)) -m testing.gpu
GPU_OPTIONS = $(CASES) $(if $(TO),--to $(TO)) $(if $(LIMIT),--seconds $(LIMIT)) $(if $(WITHOUT),--without $(WITHOUT))

gpu-check:
	$(GPU) check $(GPU_OPTIONS)

gpu-bench:
	$(GPU) bench $(GPU_OPTIONS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(ISOLATE) $(BIN)/python -m benchmarks $(CASES)

docs: setup
	$(BIN)/python docs/reference.py
