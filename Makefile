PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORE_TESTS := $(addprefix tests/,core capture curvature einsum graph ops unusual)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test simulated torches gpu-check lint sweep families packaging

demo: $(VENV)/.demo
	$(BIN)/exgrad demo

test: $(VENV)/.test
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

simulated: $(VENV)/.test
	$(MAKE) test ARGS="tests/devices --device simulated-cuda"
	$(MAKE) test ARGS="tests/devices --device simulated-mps"

torches:
	.ci/on-torch oldest --numprocesses auto
	.ci/on-torch 2.10 --numprocesses auto $(CORE_TESTS)
	.ci/on-torch 2.13 --numprocesses auto $(CORE_TESTS)
	.ci/on-torch newest --numprocesses auto

# In the Python that is already there, since a machine with a GPU may be unable to download.
gpu-check:
	$(PYTHON) -m tests.device_check $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(VENV)/.sweep
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.sweeps.operations $(ARGS)

families: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.sweeps.families $(ARGS)

packaging: $(VENV)/.lint
	.ci/packaging $(BIN)/python

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test]'
	touch $@

$(VENV)/.lint: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test,lint]'
	touch $@

$(VENV)/.sweep: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[sweep]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
