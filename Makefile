PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv --quiet --system-certs

.PHONY: demo quick test lint test-newest

demo: .venv/installed
	$(BIN)/agentteam setup
	$(BIN)/agentteam run hle.yaml --rehearse

# The tests of logic, which need no CLI and no sandbox.
quick: .venv/installed-dev
	$(BIN)/pytest -m quick -q -n auto --dist worksteal

# `setup` prints the folder of the tested CLIs, which must come before any others on PATH.
test: .venv/installed-dev .venv/acp/installed
	clis="$$($(BIN)/agentteam setup)" && PATH="$$clis:$(CURDIR)/.venv/acp/node_modules/.bin:$$PATH" $(BIN)/pytest -n 3 --dist worksteal

# Answers and files must be read alike on every Python, and a sandbox must start with one that isn't the system's.
NEWEST := .venv/newest
test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/python --version
	$(NEWEST)/bin/python -m pytest -q -p no:cacheprovider -k "not misshapen and not editor_schema" \
		tests/core tests/experiments/datasets \
		tests/experiments/test_scoring.py tests/agents/test_contract.py tests/agents/test_api_reply.py \
		tests/agents/test_events.py tests/agents/test_failures.py tests/engine/test_tally.py \
		tests/language/test_loading.py \
		tests/execution/test_launcher.py::test_a_step_gets_what_it_is_given_and_nothing_else

# From conda-forge if micromamba is installed, and otherwise uv's own build.
$(NEWEST)/bin/python: | .venv/installed-dev
	if command -v micromamba >/dev/null; \
	then micromamba create --quiet --yes --prefix "$(CURDIR)/$(NEWEST)" --channel conda-forge python; \
	else $(UV) venv --no-project --managed-python $(NEWEST); fi

$(NEWEST)/installed: pyproject.toml | $(NEWEST)/bin/python
	$(UV) pip install --python $(NEWEST)/bin/python --editable . pytest hypothesis jsonschema
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("agentteam needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(UV) pip install --python $(BIN)/python --editable '.[dev]'
	touch $@ .venv/installed

# The ACP agents whose recipes the tests follow.
.venv/acp/installed: tests/support/package.json | $(BIN)/pip
	mkdir -p $(@D) && cp $< $(@D)
	npm install --prefix $(@D) --include=optional --no-audit --no-fund --loglevel error
	touch $@
