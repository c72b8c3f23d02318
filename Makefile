# Needs only Python 3.11 or later, and make. Each target sets up the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCE := actors facade policies storage transport

.PHONY: demo test lint bench soak campaign install

demo: $(VENV)/.base
	$(BIN)/unknot demo

test: $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	@$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.base
	$(BIN)/python -m benchmarks.soak $(ARGS)

campaign: $(VENV)/.dev
	$(BIN)/python -m tests.campaign $(ARGS)

install: $(VENV)/.dev

$(BIN)/uv:
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'unknot needs Python 3.11+: try make PYTHON=python3.11')"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# The install is a tree of links to the source files, so a new file needs a new install.
INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package unknot
LAYOUT := pyproject.toml $(shell find $(SOURCE) -type d -not -name __pycache__)

$(VENV)/.base: $(LAYOUT) | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(LAYOUT) | $(BIN)/uv
	$(INSTALL) --editable '.[a2a,dashboard,mcp,nats,otel,postgres]' --group dev
	@touch $@ $(VENV)/.base

$(VENV)/.bench: $(LAYOUT) | $(BIN)/uv
	@$(INSTALL) --editable '.[nats,otel]' --group bench
	@touch $@ $(VENV)/.base
