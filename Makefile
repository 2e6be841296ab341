# Each target sets up all that it needs in $(VENV), and again when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

# Most tests wait on other processes, so more of them than there are cores can run at once.
JOBS ?= 4

.PHONY: demo test lint chaos bench recordings

demo: $(VENV)/.base-installed
	@$(BIN)/perdure demo

test: $(VENV)/.dev-installed
	$(BIN)/python -m pytest -n $(JOBS) $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

chaos: $(VENV)/.dev-installed
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

bench: $(VENV)/.dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

# What later releases must still replay, open and import. Run it for each release and each new schema.
recordings: $(VENV)/.dev-installed
	PYTHONPATH=tests $(BIN)/python -m upgrades.record

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base-installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.dev-installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.base-installed
