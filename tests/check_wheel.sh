#!/usr/bin/env bash
# Uses the package as someone without the clone would. Downloads SigLIP.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export OSIC_CACHE_DIR=$scratch/cache
unset PYTHONPATH PYTHONDONTWRITEBYTECODE # Only what is imported gets compiled, and once.

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps "$clone"
venv/bin/pip install --quiet --no-compile ./*.whl
venv/bin/python -c 'import sys, flax, jax; print(f"Python {sys.version}, jax {jax.__version__}, flax {flax.__version__}")'

venv/bin/osic --config demo_xe --config.train.max_steps=2
grep -q "What the model looks at" runs/demo_xe/report.html
venv/bin/osic --config demo_scst --config.train.max_steps=2 --config.train.report=False
venv/bin/osic caption --model runs/demo_scst cache/shapes-*/images/0.png | grep '0\.png'
test "$(venv/bin/osic sweep table4 --config demo_xe --workdir sweep --list | wc -l)" -eq 10
venv/bin/osic caption cache/shapes-*/images/0.png | tee caption.txt
grep -Eq '0\.png.[A-Z][a-z]* ([a-z]+ ){2}.*\.$' caption.txt

# These reach into JAX, whose version differs from one Python to the next.
venv/bin/pip install --quiet --no-compile pytest
cp "$clone/tests/cli/test_process.py" .
venv/bin/pytest --quiet test_process.py
