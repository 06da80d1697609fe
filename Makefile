PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# A command to put before everything that starts Ray, such as one that gives it a network of its own.
ISOLATE ?=
# Two processes, each with one thread. A file's tests stay together, since they share clusters and runs.
SIDE_BY_SIDE ?= --numprocesses 2 --dist loadfile
# The older of the two minor versions of Ray that pyproject.toml allows. constraints.txt has the newer.
OTHER_RAY ?= 2.60.1
OTHER := $(VENV)/ray-$(OTHER_RAY)

.PHONY: setup demo test test-ray test-workflows test-faults test-other-ray gpu-check gpu-bench lint bench docs

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@# Only once, since another PYTHON would mix its library with the interpreter that is there.
	[ -x $(BIN)/pip ] || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --no-compile $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On every core, where pip takes one. Some packages ship files that do not compile.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib >/dev/null 2>&1 || true
	$(BIN)/python -m compileall -q orchestrator testing benchmarks
	touch $@

demo: setup
	$(BIN)/python jobs/draw_shapes.py runs/demo-data
	$(ISOLATE) $(BIN)/orchestrator train jobs/demo.yaml

test: setup
	$(ISOLATE) $(BIN)/pytest -q $(SIDE_BY_SIDE) -m "not on_ray"

test-ray: setup
	$(ISOLATE) $(BIN)/pytest -q $(SIDE_BY_SIDE) -m on_ray

# TESTS names some of their files, in place of all.
test-workflows: setup
	$(ISOLATE) $(BIN)/pytest -q $(or $(TESTS),tests/workflows)

test-faults: setup
	$(ISOLATE) $(BIN)/pytest -q $(or $(TESTS),tests/faults)

# An environment with that Ray alone, which finds all else in the main one. A folder on PYTHONPATH would not reach
# the processes that tests start with their own.
SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(OTHER)/.installed: | $(VENV)/.installed
	$(BIN)/python -m venv --clear --without-pip $(OTHER)
	$(BIN)/pip --python $(OTHER)/bin/python install --quiet --no-compile --no-deps ray==$(OTHER_RAY)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" >"$$($(OTHER)/bin/python $(SITE))/main.pth"
	touch $@

test-other-ray: $(OTHER)/.installed
	$(OTHER)/bin/ray --version | grep -F 'version $(OTHER_RAY)'
	$(ISOLATE) $(OTHER)/bin/python -m pytest -q $(or $(TESTS),tests/ray_compat tests/cluster tests/api tests/released -m "not on_ray")
ifndef TESTS
	$(ISOLATE) $(OTHER)/bin/python -m pytest -q $(SIDE_BY_SIDE) -m on_ray
	$(ISOLATE) $(OTHER)/bin/python -m pytest -q tests/faults
endif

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
	$(BIN)/orchestrator schema --to docs/job.schema.json
	$(BIN)/python -m docs.fitting
