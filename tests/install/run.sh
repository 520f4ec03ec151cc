#!/usr/bin/env bash
# Builds the sdist and from it the wheel, installs that with no extras in a clean environment, and runs check.py there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

"${PYTHON:-python3}" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log && exit 1; }

"${PYTHON:-python3}" -m venv clean
clean/bin/pip install --quiet --no-compile torch==2.13.0 dist/*.whl  # the torch of `make setup`
clean/bin/python -I "$checkout/tests/install/check.py"
