#!/usr/bin/env bash
# Installs the latest commit in every way that a user can, and runs a checked collective on each.
# shellcheck disable=SC2317 # The checks are called by their names.
set -euo pipefail

all=(wheel pip_from_git cargo_dependency cargo_install cmake_project tutorial packages features)
usage="usage: $0 [--optimised] [CHECK...]

The checks are ${all[*]}.
Each starts in an empty directory outside the checkout, and sees only what is committed. Unless
--optimised is given, release builds are not optimised, which saves most of the time.

It needs Python with venv, CMake, pkg-config, a C compiler, the registries, and for 'features' an MPI."

case ${1-} in
-h | --help) echo "$usage" && exit ;;
--optimised) shift ;;
*) export CARGO_PROFILE_RELEASE_{OPT_LEVEL=0,LTO=false,CODEGEN_UNITS=256} ;;
esac
for check; do
    [[ " ${all[*]} " == *" $check "* ]] || { echo "$usage" >&2 && exit 2; }
done
(($#)) || set -- "${all[@]}"

scratch=$(mktemp -d)
trap 'rm -rf -- "$scratch"' EXIT
source=$scratch/source
git clone --quiet -- "$(dirname -- "${BASH_SOURCE[0]}")/.." "$source"
# The checks share what they build. Cargo would take an earlier commit's builds for this one's.
export CARGO_TARGET_DIR=$scratch/target PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH

# Starts three ranks of a command that checks its own result. Each must also say that it is one of 3.
on_three_ranks() {
    local icclrun=$1
    shift
    "$icclrun" -n 3 "$@" | tee output
    [[ $(grep -c 'rank [0-2] of 3' output) == 3 ]]
}

# The benchmark's status tells whether its results were right.
check_benchmark() {
    "$1" all_reduce --ranks 3 -b 1K -e 1K -n 2 | grep 'Out of bounds values : 0 OK'
}

# A program that knows only NCCL's names must get the drop-in under the icclrun $1.
check_drop_in() {
    HOME=$PWD "$1" --nccl -n 1 python3 -c '
import ctypes
assert ctypes.CDLL("libnccl.so").ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0' 2>&1 |
        grep 'is in use in place of NCCL'
}

install_package() {
    python3 -m venv venv
    venv/bin/pip install --quiet numpy "$1"
    cp -- "$source/examples/python/all_reduce.py" .
    on_three_ranks venv/bin/icclrun venv/bin/python all_reduce.py
    check_benchmark venv/bin/iccl-bench
    check_drop_in venv/bin/icclrun
}

# By way of the source distribution, which must therefore be whole.
wheel() {
    python3 -m venv builder
    builder/bin/pip install --quiet build
    builder/bin/python -m build --outdir dist "$source"
    install_package dist/infiniccl-*-abi3-*.whl
}

pip_from_git() {
    install_package "git+file://$source"
}

cargo_dependency() {
    cargo init --quiet --vcs none --name user
    cargo add --quiet comm --git "file://$source"
    cat >src/main.rs <<'RUST'
use comm::{Communicator, ReduceOp};

fn main() -> comm::Result<()> {
    let ranks = Communicator::threads(3)?.into_iter().map(|comm| {
        std::thread::spawn(move || {
            let mut sum = [comm.rank() as f32 + 1.0; 1024];
            comm.all_reduce_in_place(&mut sum, ReduceOp::Sum).map(|()| sum)
        })
    });
    for rank in ranks.collect::<Vec<_>>() {
        assert_eq!(rank.join().unwrap()?, [6.0; 1024]);
    }
    Ok(())
}
RUST
    cargo run --release
}

cargo_install() {
    cargo install --git "file://$source" --root . iccl-cli
    check_benchmark bin/iccl-bench
    bin/icclrun -n 3 bin/iccl-bench all_gather -b 3K -e 3K -n 2
}

cmake_project() {
    "$source/scripts/install.sh" "$PWD/prefix"
    cp -R -- "$source/examples/c" project
    cmake -S project -B build -DCMAKE_PREFIX_PATH="$PWD/prefix"
    cmake --build build
    on_three_ranks prefix/bin/icclrun build/all_reduce
    check_drop_in prefix/bin/icclrun
    [[ -s prefix/share/man/man1/icclrun.1 ]]
}

# Prints the first code block of the tutorial that contains $1.
tutorial_block() {
    awk -v wanted="$1" '
        /^```/ { if (index(block, wanted)) { found = 1; exit } inside = !inside; block = ""; next }
        inside { block = block $0 "\n" }
        END { if (found) printf "%s", block; exit !found }' "$source/docs/tutorial.md"
}

# Runs that block in this shell, with our directories in place of the reader's.
# shellcheck disable=SC2016 # The replacements are expanded when the block runs.
tutorial_step() {
    local commands
    commands=$(tutorial_block "$1")
    commands=${commands//'/path/to/checkout'/'"$source"'}
    eval "${commands//'$HOME'/'$scratch/tutorial'}"
}

# The tutorial's commands for installing and building, which the tests of its programs leave out.
tutorial() {
    tutorial_step install.sh
    tutorial_step 'cargo new'
    tutorial_block '// src/main.rs' >src/main.rs
    tutorial_step 'cargo build'
    on_three_ranks icclrun "$CARGO_TARGET_DIR/release/hello"
    tutorial_block '// hello.c' >hello.c
    tutorial_step 'cc hello.c'
    on_three_ranks icclrun ./hello
}

# Cargo builds each package from its archive too.
packages() {
    CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false \
        cargo package --manifest-path "$source/Cargo.toml" --workspace --locked
}

features() {
    local manifest=(--manifest-path "$source/Cargo.toml" --locked) feature package
    cargo metadata "${manifest[@]}" --no-deps --format-version 1 | python3 -c '
import json, sys
for package in json.load(sys.stdin)["packages"]:
    for feature in package["features"]:
        print(feature, package["name"])' | sort >pairs
    while read -r feature package; do
        echo "$package with $feature"
        cargo build --quiet --release "${manifest[@]}" -p "$package" --no-default-features --features "$feature"
    done <pairs
}

failures=0
for check; do
    mkdir -p -- "$scratch/$check"
    SECONDS=0
    # As a condition, the check would run without `-e`.
    set +e
    (set -e && cd -- "$scratch/$check" && "$check") >"$scratch/log" 2>&1 </dev/null
    status=$?
    set -e
    if ((status == 0)); then
        echo "passed  $check (${SECONDS}s)"
    else
        tail -n 40 -- "$scratch/log"
        echo "FAILED  $check"
        failures=$((failures + 1))
    fi
done
exit $((failures > 0))
