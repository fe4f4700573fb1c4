PYTHON ?= python3
GPU_PYTHON ?= $(firstword $(wildcard .venv/bin/python) $(PYTHON))
GPU_PYTHON_VERSION ?= 3.12
BIN := .venv/bin
# The OTLP receiver of the tests has an environment of its own: it pins other protobuf versions.
RECEIVER := .venv-otlp/bin/ddapm-test-agent
SCHEMAS := tests/operations/schemas/node_modules/.package-lock.json
# These tests only compute and have no time limit, so they can use the CPU time that the others leave.
COMPUTING := tests/analysis tests/importers
PARALLEL := parallel and not paired and not alone
# Tests with ranks wait for part of their time, so three of them fill two cores.
LANES ?= 3
PYTEST := PATH="$$PATH:$(CURDIR)/$(dir $(RECEIVER)):$(CURDIR)/.tools/bin" $(BIN)/pytest

# The tests start a thousand processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu gpu-packages quick lint dashboards

demo: .venv/.installed  ## run a small job with a planted fault and show the verdict
	$(BIN)/collexport demo

test: .venv/.frameworks $(RECEIVER) $(SCHEMAS)  ## all tests
	chrt --idle 0 $(BIN)/pytest -p no:cacheprovider $(COMPUTING) > .venv/computing.log 2>&1 & \
	failed=0; \
	$(PYTEST) $(COMPUTING:%=--ignore=%) -m alone || failed=1; \
	$(PYTEST) $(COMPUTING:%=--ignore=%) -m "not (alone or $(PARALLEL))" -n 2 --dist worksteal || failed=1; \
	$(PYTEST) $(COMPUTING:%=--ignore=%) -m "$(PARALLEL)" -n $(LANES) --dist worksteal || failed=1; \
	wait $$! || failed=1; cat .venv/computing.log; exit $$failed

test-gpu:  ## tests/device on NCCL, with GPU_PYTHON's own torch and no network
	$(GPU_PYTHON) tests/device/on_gpu.py build/gpu-packages

gpu-packages:  ## fetch what test-gpu needs beside torch, to be carried to the GPU's machine
	rm -rf build/$@
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)",$$/\1/p' pyproject.toml | grep -v '^torch' | $(PYTHON) -m pip download \
		--quiet --dest build/$@ --python-version $(GPU_PYTHON_VERSION) --only-binary :all: -r /dev/stdin pytest

quick: .venv/.dev  ## a sample of the tests, for daily work
	$(BIN)/pytest -n 2 --dist worksteal @tests/quick.txt

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dashboards: .venv/.dev  ## write the Grafana dashboard and the alert rules from their source
	$(BIN)/python -m dashboards

# torch comes first and pinned, so that pip does not pick a newer one with gigabytes of CUDA.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/.frameworks: .venv/.dev
	$(BIN)/pip install --quiet --editable ".[dev,frameworks]" torch==2.13.0
	touch $@

$(RECEIVER):
	$(PYTHON) -m venv .venv-otlp
	.venv-otlp/bin/pip install --quiet ddapm-test-agent

# Without npm, the tests that need these are skipped.
$(SCHEMAS): tests/operations/schemas/package-lock.json
	if command -v npm >/dev/null; then npm ci --prefix $(dir $<) --ignore-scripts --no-audit --no-fund --loglevel error; fi
