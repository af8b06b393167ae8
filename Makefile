PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint sweep packaging

demo: $(VENV)/.demo
	$(BIN)/exgrad demo

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(VENV)/.sweep
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.sweeps.operations $(ARGS)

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
