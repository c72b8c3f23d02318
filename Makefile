# Needs only Python 3.11 or later, and make. Each target sets up the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
# The released commits, and a clone that has them in its history.
RELEASES := 322d952 7639512
REPOSITORY ?= .
SOURCE := actors bridges core facade policies storage tools transport values
EXTRAS := a2a,dashboard,mcp,nats,otel,postgres,pydantic-ai
LOWEST_TESTS := \
	$(patsubst %,tests/actors/test_%.py,calls joins lock_cancellation border_values) \
	tests/values tests/actors/durable/test_turns.py \
	$(patsubst %,tests/tools/test_%.py,cli store_command store_command_postgres) \
	$(patsubst %,tests/bridges/test_%.py,a2a mcp tools_threads) \
	tests/tools/otel/test_spans.py tests/transport/nats/test_names.py

.PHONY: demo test released compat lowest lint bench soak campaign kills deploys install

demo: $(VENV)/.base
	$(BIN)/unknot demo

test: released
	$(BIN)/pytest --numprocesses $(JOBS) $(ARGS)

released: $(VENV)/.dev $(RELEASES:%=$(VENV)/releases/%/lib)

# The programs in the released commits' docs, and their examples, on this code.
compat: $(RELEASES:%=examples-of-%)
	$(BIN)/pytest --numprocesses $(JOBS) tests/compat.py

# Two are run by themselves, since a release's tests of them ask for an empty log and for the very
# figures in its docs.
examples-of-%: released
	cd $(VENV)/releases/$*/source && $(abspath $(BIN))/pytest --numprocesses $(JOBS) tests/examples \
		-k "not test_travel_agency and not test_two_domains_interlock"
	cd $(VENV)/releases/$*/source/examples && \
		$(abspath $(BIN))/python travel_agency.py > trips && grep "deadlock broken" trips && \
		$(abspath $(BIN))/python interlock_two_domains.py

# The tests that lean most on each dependency, on the lowest versions that pyproject.toml allows.
# Those have wheels only for the oldest Python.
lowest: $(VENV)/.lowest $(VENV)/releases/7639512/lib
	ln -sfn ../releases $(VENV)/lowest/releases
	$(VENV)/lowest/bin/pytest --numprocesses $(JOBS) $(LOWEST_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench $(VENV)/releases/7639512/lib
	@$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.base
	$(BIN)/python -m benchmarks.soak $(ARGS)

campaign: $(VENV)/.dev
	$(BIN)/python -m tests.campaign $(ARGS)

kills: $(VENV)/.dev
	$(BIN)/python -m tests.kills $(ARGS)

deploys: $(VENV)/.dev
	$(BIN)/python -m tests.deploys $(ARGS)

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
	$(INSTALL) --editable '.[$(EXTRAS)]' --group dev
	@touch $@ $(VENV)/.base

$(VENV)/.bench: $(LAYOUT) | $(BIN)/uv
	@$(INSTALL) --editable '.[nats,otel,postgres]' --group bench
	@touch $@ $(VENV)/.base

$(VENV)/.lowest: $(LAYOUT) | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install --quiet --python $(VENV)/lowest/bin/python --resolution lowest-direct \
		--editable '.[$(EXTRAS)]' --group dev
	@touch $@

# Without the history, as in a shallow clone, the tests that need a release skip.
$(VENV)/releases/%/lib: | $(BIN)/uv
	@mkdir -p $(@D)/source
	-git -C $(REPOSITORY) archive $* | tar -C $(@D)/source -xf - && \
		$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $@ $(@D)/source
