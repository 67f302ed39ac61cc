PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda12)

.PHONY: install demo test test-processes parity bench gpu-check wheel-check docs lint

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
	$(BIN)/python main.py --config demo_xe --config.train.report=False
	$(BIN)/python main.py --config demo_scst --config.train.report=False
	$(BIN)/python main.py eval --workdir runs/demo_scst
	$(BIN)/python benchmarks/demo_truth.py runs/demo_scst
	$(BIN)/python main.py report --workdir runs/demo_scst

test: install
	$(BIN)/python -m pytest

# Kills, signals, full disks, several devices and several processes.
test-processes: install
	$(BIN)/python -m pytest tests/processes

# Our backbones against timm and transformers. Installs PyTorch, and downloads DINOv2-small.
parity: $(VENV)/.installed-torch
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest tests/parity

# Our speed against PyTorch's. OUT=file.json keeps the figures.
bench: $(VENV)/.installed-torch
	$(BIN)/python benchmarks/speed.py $(if $(OUT),--out "$(OUT)")

# Each precision and attention path, and the paper's recipe at full size. Tiny without a GPU.
gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py

# Builds the wheel, installs it in a new environment outside the clone, and uses it there.
wheel-check:
	PYTHON=$(PYTHON) tests/check_wheel.sh

docs: install
	$(BIN)/python -m osic_jax.cli.reference > docs/reference.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
