PYTHON ?= python3
GPU_PYTHON ?= $(PYTHON)
GPU_PYTHON_VERSION ?= 3.12
BIN := .venv/bin
# The OTLP receiver of the tests has an environment of its own: it pins other protobuf versions.
RECEIVER := .venv-otlp/bin/ddapm-test-agent
SCHEMAS := tests/operations/schemas/node_modules/.package-lock.json
PARALLEL := parallel and not paired and not alone
# The CUDA builds of torch on which tests/device runs: one with nccl2, and one with the older NCCL backend.
CUDA_ENVIRONMENTS ?= .venv-cuda .venv-cuda-legacy
# Tests with ranks wait for part of their time, so three of them fill two cores.
LANES ?= 3
PYTEST := PATH="$$PATH:$(CURDIR)/$(dir $(RECEIVER)):$(CURDIR)/.tools/bin" $(BIN)/pytest --ignore=tests/device

# The tests start a thousand processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-extended test-cuda cuda-environments test-gpu gpu-packages lint dashboards

demo: .venv/.installed  ## run a small job with a planted fault and show the verdict
	$(BIN)/collexport demo

test: .venv/.dev  ## the first tier: all tests that only compute, and a few real jobs
	$(BIN)/pytest -m "not (job or extended)" -n 2 --dist worksteal
	$(BIN)/pytest -m "smoke and not extended" -n 2 --dist worksteal

test-all: test test-extended test-cuda  ## both tiers

test-extended: .venv/.frameworks $(RECEIVER) $(SCHEMAS)  ## the second tier, except tests/device
	failed=0; \
	$(PYTEST) -m "extended and alone" || failed=1; \
	$(PYTEST) -m "extended and not (alone or $(PARALLEL))" -n 2 --dist worksteal || failed=1; \
	$(PYTEST) -m "extended and $(PARALLEL)" -n $(LANES) --dist worksteal || failed=1; \
	exit $$failed

test-cuda: cuda-environments  ## tests/device, on the stand-in if there is no GPU
	failed=0; for environment in $(CUDA_ENVIRONMENTS); do \
		$$environment/bin/pytest tests/device -m "extended and not parallel" || failed=1; \
		$$environment/bin/pytest tests/device -m parallel -n $(LANES) --dist worksteal || failed=1; \
	done; exit $$failed

cuda-environments: $(CUDA_ENVIRONMENTS:%=%/.installed)

test-gpu:  ## tests/device and the overhead on a GPU, with GPU_PYTHON's own torch and no network
	$(GPU_PYTHON) tests/device/on_gpu.py build/gpu-packages $(PARTS)

gpu-packages:  ## fetch what test-gpu needs beside torch, to be carried to the GPU's machine
	rm -rf build/$@
	sed -n '/^dependencies/,/^]/s/^ *"\([^"]*\)".*/\1/p' pyproject.toml | grep -v '^torch' | $(PYTHON) -m pip download \
		--quiet --dest build/$@ --python-version $(GPU_PYTHON_VERSION) --only-binary :all: -r /dev/stdin hypothesis pytest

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

.venv-cuda/.installed .venv-cuda-legacy/.installed: .venv-%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable ".[tests-$*]"
	touch $@

$(RECEIVER):
	$(PYTHON) -m venv .venv-otlp
	.venv-otlp/bin/pip install --quiet ddapm-test-agent

# Without npm, the tests that need these are skipped.
$(SCHEMAS): tests/operations/schemas/package-lock.json
	if command -v npm >/dev/null; then npm ci --prefix $(dir $<) --ignore-scripts --no-audit --no-fund --loglevel error; fi
