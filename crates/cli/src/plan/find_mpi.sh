# shellcheck shell=sh disable=SC2154
# Succeeds if this node can build the feature `mpi`. build.rs assigns `mpicc` and `node`.
compiler=$(command -v "${MPICC:-$mpicc}" || command -v mpicc) || compiler=false
if ! echo '#include <mpi.h>' | "$compiler" -E -x c - >/dev/null 2>&1; then
    echo "icclrun: node $node has no mpicc that finds mpi.h, so no node is built for MPI" >&2
    exit 1
fi

[ -z "${LIBCLANG_PATH-}" ] || exit 0
for directory in /usr/lib* /usr/lib*/* /usr/lib*/*/lib /usr/local/lib* "$(llvm-config --libdir 2>/dev/null)"; do
    for file in "$directory"/libclang.so* "$directory"/libclang-[0-9]*.so*; do
        [ ! -f "$file" ] || exit 0
    done
done
echo "icclrun: node $node has no libclang, so no node is built for MPI" >&2
exit 1
