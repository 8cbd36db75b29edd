# Each target builds the environment first if it is missing. Pass flags to tapeflow or pytest with ARGS="...".
PYTHON ?= python3
VENV ?= .venv
# The package accepts a range of versions; development uses this one.
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

.PHONY: run test test-slow lint

run: $(VENV)/.installed
	"$(BIN)/tapeflow" run workflows/workflow.tape --plan annealing $(ARGS)

test: $(VENV)/.installed-dev
	"$(BIN)/pytest" --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

test-slow: $(VENV)/.installed-dev
	"$(BIN)/pytest" -m "hub or slow" --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet $(TORCH) --editable .
	"$(BIN)/python" -m compileall -q tapeflow megatron_lite
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet $(TORCH) --editable '.[dev]'
	@touch $@ $(VENV)/.installed
