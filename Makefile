# Python 3.11 gets an older JAX, in which int8 is slow.
PYTHON ?= $(shell .ci/find-python 3.13 3.12 2>/dev/null || echo python3)
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda12)

# Three environments, each made on first use. PyTorch's cuDNN would overwrite JAX's, so it has only CPU JAX beside it.
VENV ?= .venv
TORCH_VENV ?= .venv-torch
PLAN_VENV ?= .venv-plan

# To use an environment that you have, with nothing installed into it, name its programs: make parity TORCH_BIN=DIR/bin
BIN := $(VENV)/bin
TORCH_BIN := $(TORCH_VENV)/bin
PLAN_BIN := $(PLAN_VENV)/bin
stamp = $(if $(filter file,$(origin $(1)BIN)),$($(1)VENV)/.installed)
demo bench gpu-check gpu-plan: export PYTHONPATH := $(CURDIR)

out = $(if $(OUT),--out "$(OUT)")

# $(call environment,PYTHON,OLDEST_MINOR_VERSION,PACKAGES)
define environment
@python=$(1) && { test -x $(@D)/bin/pip || { \
  "$$python" -c 'import sys; sys.exit(sys.version_info < (3, $(2)) and "This needs Python 3.$(2) or newer: add PYTHON=python3.12")' \
  && "$$python" -m venv $(@D); }; }
$(@D)/bin/python -m pip install --quiet --editable $(3)
@touch $@
endef

.PHONY: install install-torch demo test test-processes parity bench gpu-check gpu-plan wheel-check docs lint

install: $(call stamp,)
install-torch: $(call stamp,TORCH_)

$(VENV)/.installed: pyproject.toml
	$(call environment,"$(PYTHON)",11,".[dev$(CUDA)]")

$(TORCH_VENV)/.installed: pyproject.toml
	$(call environment,"$(PYTHON)",11,".[torch]")

# Counts depend on the compiler, so its version is fixed. It needs Python 3.12.
$(PLAN_VENV)/.installed: pyproject.toml
	@test "$$(uname)" = Linux || { echo "make gpu-plan needs Linux: JAX has no CUDA build for $$(uname)." >&2; exit 1; }
	$(call environment,$(if $(filter file,$(origin PYTHON)),$$(.ci/find-python 3.12 3.13 3.14),"$(PYTHON)"),12,. "jax[cuda12]==0.12.1")

# Both stages on drawn scenes, then the scores and some captions of unseen ones.
demo: install
	$(BIN)/python main.py --config demo_xe --config.train.report=False
	$(BIN)/python main.py --config demo_scst --config.train.report=False
	$(BIN)/python main.py eval --workdir runs/demo_scst
	$(BIN)/python benchmarks/demo_truth.py runs/demo_scst
	$(BIN)/python main.py report --workdir runs/demo_scst

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Kills, signals, full disks, several devices and several processes.
test-processes: install
	$(BIN)/python -m pytest tests/processes

# Our backbones against timm and transformers. Installs PyTorch, and downloads pretrained weights.
parity: install-torch
	JAX_PLATFORMS=cpu $(TORCH_BIN)/python -m pytest tests/parity

# Our speed against PyTorch's. OUT=file.json keeps the figures, CASES="beam scst" picks some, and EAGER=1 skips torch.compile.
bench: install install-torch
	$(BIN)/python benchmarks/speed.py --peer-python $(TORCH_BIN)/python $(out) $(if $(EAGER),--eager) $(CASES)

# That a card learns, and its speed on the paper's recipe. Tiny without a GPU. Takes OUT=file.json and PARTS="speed loop".
gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py $(out) $(PARTS)

# Compiles the paper's steps for a GPU, on a machine that needs none, and counts what they cost. Takes OUT=file.json.
gpu-plan: $(call stamp,PLAN_)
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 $(PLAN_BIN)/python benchmarks/gpu_plan.py $(out)

# Builds the wheel, installs it in a new environment outside the clone, and uses it there. Then it does the same
# on Python 3.11, with every dependency at its lower bound.
wheel-check:
	PYTHON="$(PYTHON)" OLDEST_PYTHON="$$(.ci/find-python 3.11)" tests/check_wheel.sh

docs: install
	$(BIN)/python -m osic_jax.cli.reference > docs/reference.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
