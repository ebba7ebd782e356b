#!/usr/bin/env bash
# Checks formatting, lints and documentation, and that the committed PTX is current.
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

cargo fmt --all --check
cargo clippy --locked --workspace --all-targets -- -D warnings
cargo clippy --locked --workspace --all-targets --features mpi,all-devices -- -D warnings
cargo clippy --locked --profile quick -p iccl-python --features extension -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --no-deps
shellcheck .ci/* scripts/*.sh crates/cli/src/plan/*.sh tests/src/hosts/ssh
ruff format --check
ruff check
mypy
scripts/compile_kernels.py --check
