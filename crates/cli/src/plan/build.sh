# shellcheck shell=sh disable=SC2154
# The build on one node. build.rs assigns the lower-case variables, and the arguments are CMake's.
set -e
PATH=$PATH:$HOME/.cargo/bin
[ -d "$project" ] || { printf "icclrun: there is no directory %s\n" "$project" >&2; exit 1; }

for source in "$project" "${file_source:-$named_source}" "${INFINICCL_ROOT-}" "$our_source" ""; do
    [ -f "$source/scripts/install.sh" ] && [ -f "$source/crates/comm/Cargo.toml" ] && break
done
[ -n "$source" ] || { echo "icclrun: set INFINICCL_ROOT to the source of the library" >&2; exit 1; }

if [ -z "${MPICC-}" ] && [ -n "$mpicc" ] && found=$(command -v "$mpicc"); then
    # Another MPI that comes earlier in PATH still wins, as it does for mpirun.
    first=$(command -v mpicc) || first=$found
    [ "${first%/*}" != "${found%/*}" ] || export MPICC="$found"
fi
export CARGO_TARGET_DIR="$source/build/$type"
"$source/scripts/install.sh" "$prefix" ${features:+--features "$features"}

cd "$project"
export INFINICCL_INSTALL="$prefix" CARGO_TARGET_DIR="$project/build/$type"
export CMAKE_PREFIX_PATH="$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"
if [ "$project" = "$source" ]; then
    cargo build --release --package iccl-examples --bins --examples ${features:+--features "$features"}
elif [ -f CMakeLists.txt ]; then
    cmake -S . -B "build/$type" "$@"
    cmake --build "build/$type" --parallel "$(nproc)"
elif [ -f Cargo.toml ]; then
    cargo build --release --bins --examples
else
    printf "icclrun: %s has no CMakeLists.txt or Cargo.toml, so only the library was built\n" "$project" >&2
fi
