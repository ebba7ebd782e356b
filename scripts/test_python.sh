#!/usr/bin/env bash
# Builds the wheel without optimisation, and runs the Python tests on it.
set -euo pipefail

usage="usage: [PYTHON=python3] $0 [PYTEST FLAGS]

It needs maturin in PATH, and pytest and NumPy in PYTHON, to which it adds nothing. Tests that need
torch or a GPU are listed as skipped where there is none."

case ${1-} in -h | --help) echo "$usage" && exit ;; esac
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
site=$PWD/target/python

rm -rf -- "$site"
maturin build --quiet --locked --profile quick --out "$site/wheel"
"$python" -m pip install --quiet --no-deps --no-index --root-user-action ignore \
    --target "$site" "$site"/wheel/*.whl
PATH=$site/bin:$PATH PYTHONPATH=$site "$python" -m pytest "$@"
