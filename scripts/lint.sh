#!/usr/bin/env bash
# Checks formatting, lints and documentation, that no binary file is committed, and that the
# committed PTX is current.
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

# Git marks each file whose committed contents are not text with "i/-text".
if git ls-files --eol | grep '^i/-text'; then
    echo "$0: the files above are binary, and must not be committed" >&2
    exit 1
fi

cargo fmt --all --check
features=mpi,all-devices,manuals,iccl-cudarc/client,iccl-python/extension
cargo clippy --locked --workspace --all-targets --features $features -- -D warnings
# Only this crate has code that a feature turns off.
cargo clippy --locked -p comm -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --no-deps
shellcheck .ci/* scripts/*.sh crates/cli/src/plan/*.sh tests/src/hosts/ssh tests/src/guests/{boot,init,run,serve}
ruff format --check
ruff check
mypy
scripts/compile_kernels.py --check
