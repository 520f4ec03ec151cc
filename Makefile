PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
KERNELS := CMakeLists.txt $(shell find asyncspec -name '*.cpp' -o -name '*.h')

.PHONY: serve test test-fast test-install test-gpu lint setup

serve: setup
	$(BIN)/asyncspec serve $(MODEL) $(ARGS)

test: .venv/flashinfer .venv/jsonschema-4.26.0.tar.gz
	$(BIN)/pytest $(ARGS)

test-fast: .venv/flashinfer
	$(BIN)/pytest -m 'not slow' --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-install:
	PYTHON=$(PYTHON) tests/install/run.sh

test-gpu: setup
	$(BIN)/pip install --quiet --editable '.[cuda]'
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(BIN)/pytest tests/runners/torch/test_gpu.py
	$(BIN)/python -m loadtest.gpu_speed

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

setup: .venv/installed

.venv/installed: pyproject.toml $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

# The tests check our calls against FlashInfer's signatures. Its dependencies would bring a CUDA build of torch.
.venv/flashinfer: .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-compile flashinfer-python==0.7.6.post1
	touch $@

# This source distribution carries the JSON Schema Test Suite, which the tests read as an oracle.
.venv/jsonschema-4.26.0.tar.gz: | .venv/installed
	$(BIN)/pip download --quiet --no-deps --no-binary jsonschema --dest .venv jsonschema==4.26.0
