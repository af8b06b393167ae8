PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORE_TESTS := $(addprefix tests/,capture curvature einsum families first_order graph ops ownership streaming zoo)
QUICK_TESTS := exgrad $(addprefix tests/,released graph/test_nodes.py graph/test_freshness.py \
	capture/test_mixing.py capture/test_shares.py capture/test_slow_path.py capture/test_structure.py \
	ops/test_accelerator_rules.py ops/test_register_rule.py first_order/test_quantities.py first_order/test_jacobians.py)
# Little of what is installed is ever imported, so bytecode is written on first use instead.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet
ON_ALL_CORES := --numprocesses auto --maxprocesses 4 --dist worksteal
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo install quick test simulated simulated-cuda simulated-mps oldest torches gpu-check lint docs scripts \
	sweep families packaging

demo: $(VENV)/.demo
	$(BIN)/exgrad demo

install: $(VENV)/.develop

quick: install
	$(PYTEST) $(ON_ALL_CORES) $(QUICK_TESTS)

test: install
	$(PYTEST) $(ON_ALL_CORES) $(ARGS)

simulated: simulated-cuda simulated-mps

# A GPU's prices lead the planner along other routes. These tests need float64, which MPS lacks.
simulated-cuda: RANGE_TESTS := tests/first_order/test_range.py
simulated-cuda simulated-mps: install
	$(PYTEST) tests/devices $(RANGE_TESTS) --device $@ $(ARGS)

oldest:
	.ci/on-torch oldest $(addprefix tests/,graph ops released streaming/test_stream.py \
		einsum/test_tied_lookups.py einsum/test_wide_layers.py capture/test_unusual_graphs.py \
		capture/test_mixing.py capture/test_shares.py capture/test_slow_path.py capture/test_structure.py \
		mislabel/files/test_vote_files.py::test_a_text_may_be_the_item_and_one_hot_classes_are_no_annotators)

torches:
	.ci/on-torch oldest --numprocesses auto
	.ci/on-torch 2.10 --numprocesses auto $(CORE_TESTS)
	.ci/on-torch 2.13 --numprocesses auto $(CORE_TESTS)
	.ci/on-torch newest --numprocesses auto

# In the Python that is already there, since a machine with a GPU may be unable to download.
gpu-check:
	$(PYTHON) -m tests.device_check $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 DISABLE_MKDOCS_2_WARNING=true $(BIN)/mkdocs build

scripts: install
	$(BIN)/python .ci/scripts $(ARGS)

sweep: $(VENV)/.sweep
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.sweeps.operations $(ARGS)

families: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.sweeps.families $(ARGS)

packaging: install
	.ci/packaging $(BIN)/python

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[docs]'
	touch $@

$(VENV)/.develop: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test,lint,docs]'
	touch $(VENV)/.demo $(VENV)/.docs $@

$(VENV)/.sweep: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[sweep]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
