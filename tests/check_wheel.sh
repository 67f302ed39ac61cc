#!/usr/bin/env bash
# Uses the package as someone without the clone would. Downloads DINOv2-small.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export OSIC_CACHE_DIR=$scratch/cache

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps "$clone"
venv/bin/pip install --quiet --no-compile ./*.whl

venv/bin/osic --config demo_xe --config.train.max_steps=2
grep -q "What the model looks at" runs/demo_xe/report.html
test "$(venv/bin/osic sweep table4 --config demo_xe --workdir sweep --list | wc -l)" -eq 10
venv/bin/osic caption cache/shapes-*/images/0.png | tee caption.txt
grep -Eq '0\.png.([a-z]+ ){2}' caption.txt
