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

# Both stages again on the oldest Python, with every dependency at its lower bound.
"${OLDEST_PYTHON:-${PYTHON:-python3}}" -m venv oldest
oldest/bin/python - "$clone/pyproject.toml" >lowest.txt <<'END'
import re, sys, tomllib

for requirement in tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"]:
    print(re.sub(r">=([^,]+).*", r"==\1", requirement))
END
oldest/bin/pip install --quiet --no-compile ./*.whl pytest --requirement lowest.txt
oldest/bin/osic --config demo_xe --workdir runs/oldest --config.train.max_steps=2 --config.train.optimiser=muon
oldest/bin/osic --config demo_scst --workdir runs/oldest_scst --config.train.init_from=runs/oldest \
  --config.train.max_steps=2 --config.train.report=False
oldest/bin/osic export --model runs/oldest_scst --out exported
cp "$clone/tests/training/test_step.py" .
oldest/bin/pytest --quiet test_step.py # Each optimiser against its equations.
