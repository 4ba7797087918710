PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TOOLS := .tools
export PATH := $(CURDIR)/$(TOOLS)/node/bin:$(CURDIR)/$(TOOLS)/npm/node_modules/.bin:$(PATH)

.PHONY: demo test lint tools binary n8n fuzz benchmark constraints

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

fuzz: $(VENV)/.developer
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

# In an environment of its own, so that nothing of the tests' gets in.
binary:
	$(PYTHON) -m venv --clear build/binary
	build/binary/bin/pip install --quiet -c constraints.txt '.[otel]' pyinstaller
	build/binary/bin/pyinstaller --noconfirm --log-level WARN --workpath build/binary/work deploy/binary/mcp-audit-proxy.spec

# Real n8n (2.3 GB), in a network of its own that has loopback alone.
n8n: tools $(TOOLS)/n8n/.installed
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest tests/n8n/real_n8n.py $(ARGS)'

$(TOOLS)/n8n/.installed: tests/n8n/install.sh | tools
	bash tests/n8n/install.sh $(TOOLS)/n8n
	touch $@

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
