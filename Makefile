PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda12)

.PHONY: install demo test test-processes parity lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "osic-jax needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev$(CUDA)]"
	@touch $@

$(VENV)/.installed-torch: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[torch]"
	@touch $@

# Both stages on drawn scenes, then the scores and some captions of unseen ones.
demo: install
	$(BIN)/python main.py --config demo_xe
	$(BIN)/python main.py --config demo_scst
	$(BIN)/python main.py eval --workdir runs/demo_scst
	$(BIN)/python benchmarks/demo_truth.py runs/demo_scst

test: install
	$(BIN)/python -m pytest

# Kills, signals, full disks, several devices and several processes.
test-processes: install
	$(BIN)/python -m pytest tests/processes

# Our backbones against timm and transformers. Installs PyTorch, and downloads DINOv2-small.
parity: $(VENV)/.installed-torch
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest tests/parity

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
