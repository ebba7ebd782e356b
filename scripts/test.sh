#!/usr/bin/env bash
# Runs the tests.
set -euo pipefail

usage="usage: $0 [--rigs | --full | --verbs]

With no flag: the tests that need only Cargo and a C compiler. The others are listed as ignored.
  --rigs  Those too. They need root and what .ci/install installs.
  --full  As --rigs, with every conformance case instead of a sample, the longest tests, and
          the feature mpi on MPICH as well as on Open MPI.
  --verbs Only the long tests on emulated Soft-RoCE, which the others leave out."

mpis=(openmpi)
case ${1-} in
'') selection=(--skip full:: --skip full_on_verbs::) ;;
--rigs) selection=(--include-ignored --skip full:: --skip full_on_verbs::) ;;
--full) selection=(--include-ignored --skip full_on_verbs::) && mpis+=(mpich) && export ICCL_TEST_FULL=1 ;;
--verbs) selection=(--include-ignored full_on_verbs::) ;;
-h | --help) echo "$usage" && exit ;;
*) echo "$usage" >&2 && exit 2 ;;
esac

cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
if [[ ${1-} == --verbs ]]; then
    exec cargo test --locked --workspace --test verbs -- "${selection[@]}"
fi
cargo test --locked --workspace --no-fail-fast -- "${selection[@]}"
cargo test --locked --workspace --no-fail-fast --features all-devices --test devices --test toy_backend -- "${selection[@]}"
cargo test --locked --workspace --no-fail-fast --features all-devices --test icclrun --test run -- devices
if [[ $# == 0 ]]; then
    echo "Skipped: the feature mpi, which needs --rigs."
    exit
fi

for mpi in "${mpis[@]}"; do
    # rsmpi does not notice that another MPI is asked for.
    cargo clean --quiet -p mpi-sys -p iccl-mpi
    MPICC=mpicc.$mpi cargo test --locked --workspace --features mpi --test mpi -- "${selection[@]}"
done
cargo clean --quiet -p mpi-sys -p iccl-mpi
