# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint bench test-cuda

demo: .venv/has-ckptd
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	out=$$(mktemp -d) && PYTHON=$(PYTHON) protos/generate $$out && diff -r -x __init__.py -x __pycache__ $$out/ckptd/v1 ckptd/v1

bench: .venv/has-bench .venv/has-test
	$(BIN)/python -m benchmarks $(ROWS)

test-cuda: .venv/has-bench .venv/has-test
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU")'
	$(BIN)/pytest -m cuda
	$(BIN)/python -m benchmarks gpu

.venv/has-ckptd: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) -e .
	touch $@

.venv/has-%: .venv/has-ckptd
	$(PIP) -e '.[$*]'
	touch $@
