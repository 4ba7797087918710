PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TOOLS := .tools
export PATH := $(CURDIR)/$(TOOLS)/node/bin:$(CURDIR)/$(TOOLS)/npm/node_modules/.bin:$(PATH)

.PHONY: demo test lint tools benchmark constraints

demo: $(VENV)/.installed
	$(BIN)/mcp-audit-proxy demo

test: $(VENV)/.developer
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: tools
	$(BIN)/python -m benchmarks $(ARGS)

# Other people's servers, clients and proxies, for the tests and benchmarks that use them.
tools: $(VENV)/.developer $(TOOLS)/.installed

$(TOOLS)/.installed: tests/install-tools.sh | $(VENV)/.developer
	bash tests/install-tools.sh $(TOOLS) $(BIN)
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	$(BIN)/python -m compileall -q proxy memory_plugin
	touch $@

$(VENV)/.developer: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

constraints: $(VENV)/.developer
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --extra dev \
		--no-header --no-annotate pyproject.toml -o constraints.txt
