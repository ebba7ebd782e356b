#!/usr/bin/env bash
# Builds the wheel without optimisation, and runs the Python tests on it.
set -euo pipefail

usage="usage: [PYTHON=python3] $0 [--same-wheel] [PYTEST FLAGS]

It needs maturin in PATH, and pytest and NumPy in PYTHON, to which it adds nothing. Tests that need
torch or a GPU are listed as skipped where there is none.
  --same-wheel  Test the wheel that the last run built. It suits every version of Python."

case ${1-} in -h | --help) echo "$usage" && exit ;; esac
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
wheels=$PWD/target/python-wheel
site=$PWD/target/python

if [[ ${1-} == --same-wheel ]]; then
    shift
else
    rm -rf -- "$wheels"
    "$python" python/build_wheel.py --quiet --locked --profile quick --out "$wheels"
fi
# The installed commands name their interpreter, so each Python installs the wheel for itself.
rm -rf -- "$site"
"$python" -m pip install --quiet --no-deps --no-index --root-user-action ignore \
    --target "$site" "$wheels"/*.whl
PATH=$site/bin:$PATH PYTHONPATH=$site "$python" -m pytest "$@"
