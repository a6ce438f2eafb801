PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test lint

demo: .venv/installed
	$(BIN)/agentteam setup
	$(BIN)/agentteam run hle.yaml --rehearse

# The tests that start no other program.
quick: .venv/installed-dev
	$(BIN)/pytest --quick -q -n auto --dist worksteal

# `setup` prints the folder of the tested CLIs, which must come before any others on PATH.
test: .venv/installed-dev .venv/acp/installed
	clis="$$($(BIN)/agentteam setup)" && PATH="$$clis:$(CURDIR)/.venv/acp/node_modules/.bin:$$PATH" $(BIN)/pytest -n 3 --dist worksteal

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
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed

# The ACP agents whose recipes the tests follow.
.venv/acp/installed: tests/support/package.json | $(BIN)/pip
	mkdir -p $(@D) && cp $< $(@D)
	npm install --prefix $(@D) --include=optional --no-audit --no-fund --loglevel error
	touch $@
