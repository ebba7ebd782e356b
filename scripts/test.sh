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
'') selection=(--skip full:: --skip full_on_verbs::) && mpis=() ;;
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

# Every stage runs, so that one run shows all failures.
failed=()
stage() {
    local name=$1
    shift
    cargo test --locked --workspace --no-fail-fast "$@" || failed+=("$name")
}

# rsmpi does not notice that another MPI is asked for.
forget_mpi() {
    cargo clean --quiet -p mpi-sys -p iccl-mpi
}

for mpi in "${mpis[@]}"; do
    forget_mpi
    MPICC=mpicc.$mpi stage "$mpi" --features mpi --test mpi -- "${selection[@]}"
done
forget_mpi
stage devices --features all-devices --test devices --test toy_backend -- "${selection[@]}"
stage "icclrun with devices" --features all-devices --test icclrun --test run -- devices
# This is last, so that the programs in target/debug are left with the default features.
stage "default features" -- "${selection[@]}"

((${#mpis[@]})) || echo "Skipped: the feature mpi, which needs --rigs."
for name in "${failed[@]}"; do
    echo "Failed: $name" >&2
done
((${#failed[@]} == 0))
