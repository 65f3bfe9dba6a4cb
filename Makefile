PYTHON ?= python3
BIN := .venv/bin

CUDA ?= cuda13
DATA ?= data
BENCH := $(BIN)/python benchmarks
PYTEST := pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test test-pinned test-gpu lint docs bench bench-gpu

demo: .venv/installed
	$(BIN)/lofistream run pipelines/demo.toml --out runs/demo

# Tests start many processes, each of which would otherwise compile the package again.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q lofistream
	$(BIN)/$(PYTEST)

# The suite again, with the Dask that Dask-CUDA pins, and with NVRTC. It needs no GPU.
test-pinned: .venv-pinned/installed
	.venv-pinned/bin/python -m compileall -q lofistream
	.venv-pinned/bin/$(PYTEST)

test-gpu: .venv-$(CUDA)/installed
	.venv-$(CUDA)/bin/$(PYTEST) --gpu -m gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pages of settings, commands and the Python API come from the code.
docs: .venv/installed
	$(BIN)/python docs/generate.py

# All of docs/performance.md.
bench: .venv/installed-bench
	$(BENCH)/run.py --data $(DATA)
	$(BENCH)/ingest.py --data $(DATA)
	$(BENCH)/multiindex.py reduction --data $(DATA)
	$(BENCH)/report.py --data $(DATA)
	$(BENCH)/faults.py overhead
	$(BENCH)/gradient.py throughput
	$(BENCH)/networks.py speed
	$(BENCH)/theory.py denoisers denoisers_of_rank_3
	$(BENCH)/wide.py --data $(DATA)

bench-gpu: .venv-$(CUDA)/installed
	.venv-$(CUDA)/bin/python benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed

.venv/installed-bench: .venv/installed
	$(BIN)/python -m pip install --quiet statsmodels
	touch $@

.venv-cuda%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[dev,cuda$*]"
	touch $@

# The cuda13 extra without the gigabytes of libraries that only a GPU can use.
.venv-pinned/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[dev]" "dask-cuda[cu13]" cupy-cuda13x nvidia-cublas
	touch $@
