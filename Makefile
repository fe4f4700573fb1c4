PYTHON ?= python3
BIN := .venv/bin
# The OTLP receiver of the tests has an environment of its own: it pins other protobuf versions.
RECEIVER := .venv-otlp/bin/ddapm-test-agent

.PHONY: demo test quick lint

demo: .venv/.installed  ## run a small job with a planted fault and show the verdict
	$(BIN)/collexport demo

test: .venv/.dev $(RECEIVER)  ## all tests
	PATH="$$PATH:$(CURDIR)/$(dir $(RECEIVER))" $(BIN)/pytest

quick: .venv/.dev  ## the tests that start no job
	$(BIN)/pytest -m "not job"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch comes first and pinned, so that pip does not pick a newer one with gigabytes of CUDA.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(RECEIVER):
	$(PYTHON) -m venv .venv-otlp
	.venv-otlp/bin/pip install --quiet ddapm-test-agent
