# Each target sets up what it needs, in an ignored folder. docs/testing.md describes them.
PYTHON ?= python3
# A release such as 2.11.0, `newest`, or `installed` for the one that $(PYTHON) already has.
TORCH ?= $(if $(filter test-cuda,$(MAKECMDGOALS)),newest,2.13.0)
LEGS ?= oldest 2.11 newest
# For pytest.
ARGS ?=

VENV := .venv$(if $(filter-out 2.13.0,$(TORCH)),-$(TORCH))
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := -m pytest -n auto --maxprocesses 4 --dist worksteal
UV := .tools/uv/bin/uv
CONDA := micromamba create --quiet --yes -c conda-forge --prefix
export PATH := $(PATH):$(CURDIR)/.tools/minio/bin
# Or each daemon and rank of the tests would compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-nodes test lint bench test-bench test-cuda test-engines test-nodes test-clouds test-matrix test-exchange bundle minio

demo: $(VENV)/has-ckptd
	$(BIN)/python examples/demo.py

demo-nodes: $(VENV)/has-ckptd
	$(BIN)/python examples/demo_nodes.py

test: $(VENV)/has-test
	$(BIN)/python $(PYTEST) $(ARGS)

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	out=$$(mktemp -d) && PYTHON=$(PYTHON) protos/generate $$out && diff --to-file ckptd/ipc $$out/ckptd/ipc/*

bench: $(VENV)/has-bench $(VENV)/has-test
	$(BIN)/python -m benchmarks $(ROWS)

test-bench: $(VENV)/has-bench $(VENV)/has-test
	$(BIN)/python -m benchmarks all --quick

test-cuda: $(VENV)/has-test
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and f"torch {torch.__version__} sees no GPU")'
	$(BIN)/pytest -m cuda $(ARGS)
	$(BIN)/python -m benchmarks gpu

test-engines: $(VENV)/has-test .tools/engines/ready
	PATH="$$PATH:$(CURDIR)/.tools/engines/bin" .tools/engines/bin/python $(PYTEST) -m engines $(ARGS)

test-nodes: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m nodes $(ARGS)

test-clouds: $(VENV)/has-test .tools/clouds/ready
	PATH="$$PATH:$(CURDIR)/.tools/clouds/node_modules/.bin" .tools/clouds/bin/python -m pytest -m clouds $(ARGS)

test-matrix: $(LEGS:%=.tools/matrix/%/ready) minio
	@failed=; for leg in $(LEGS); do \
	    echo "== $$leg"; .tools/matrix/$$leg/bin/python $(PYTEST) $(ARGS) || failed="$$failed $$leg"; \
	done; \
	$(MAKE) --no-print-directory test-exchange || failed="$$failed exchange"; \
	[ -z "$$failed" ] || { echo "failed:$$failed"; exit 1; }

test-exchange: $(LEGS:%=.tools/matrix/%/ready)
	.tools/matrix/$(firstword $(LEGS))/bin/python tools/exchange.py $(LEGS:%=.tools/matrix/%/bin/python)

bundle: $(UV)
	.tools/uv/bin/python tools/bundle.py dist/gpu

minio: .tools/minio/bin/minio

# `venv --system-site-packages` would miss a torch that is itself in a virtual environment.
torch.installed = $(PYTHON) -c 'import site, sys, torch; print("import site", \
    *(f"site.addsitedir({path!r})" for path in sys.path if path.endswith("-packages")), sep="; ")' \
    > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/installed.pth"
torch.newest = $(PIP) torch

$(VENV)/has-ckptd: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(or $(torch.$(TORCH)),$(PIP) torch==$(TORCH))
	$(PIP) -e .
	touch $@

# One pip at a time, even with -j.
$(VENV)/has-lint: | $(VENV)/has-test

$(VENV)/has-%: $(VENV)/has-ckptd
	$(PIP) -e '.[$*]'
	touch $@

# The legs of the matrix: what each takes from conda-forge, and how uv installs the rest.
conda.oldest := python=3.11 'pytorch=2.7.*=cpu_generic*'
uv.oldest := --resolution lowest-direct --excludes tools/from-conda.txt
conda.2.11 := python=3.12
uv.2.11 := 'torch==2.11.*' transformers==5.17.0
conda.newest := python=3.13

.tools/matrix/%/ready: pyproject.toml Makefile | $(UV)
	$(if $(conda.$*),,$(error there is no leg named $*; choose from oldest, 2.11 and newest))
	[ -x $(@D)/bin/python ] || $(CONDA) $(CURDIR)/$(@D) $(conda.$*)
	$(UV) pip install --quiet --python $(@D)/bin/python --upgrade -e '.[test]' $(uv.$*)
	touch $@

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet --disable-pip-version-check uv

# An environment that sees the packages of $(VENV), and adds its own.
define layer
$(BIN)/python -m venv --without-pip $(@D)
$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
    > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(1)
endef

.tools/engines/ready: pyproject.toml | $(VENV)/has-test
	$(call layer,-e '.[engines]')
	touch $@

.tools/clouds/ready: | $(VENV)/has-test
	$(call layer,adlfs gcsfs gcp-storage-emulator pyarrow)
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(@D) azurite
	touch $@

.tools/minio/bin/minio:
	$(CONDA) $(CURDIR)/.tools/minio minio-server
