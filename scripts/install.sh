#!/usr/bin/env bash
# Builds the C library and the command lines, and installs them under PREFIX.
set -euo pipefail

usage="usage: $0 PREFIX [CARGO FLAGS]

Installs icclrun and iccl-bench with their man pages and shell completions, and libinfiniccl with
its headers, a pkg-config file and a CMake package. Links to iccl-bench with the names of
nccl-tests' programs go in libexec/infiniccl/nccl-tests. The drop-in libnccl.so.2 goes in
lib/infiniccl, where only 'icclrun --nccl' looks for it.
The flags go to 'cargo build'. The profile is 'release' unless they name another."

case ${1-} in
-h | --help) echo "$usage" && exit ;;
'' | -*) echo "$usage" >&2 && exit 2 ;;
esac
prefix=$1
shift

fail() {
    echo "$0: $*" >&2
    exit 1
}

root=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/..
capi=$root/crates/capi
# In bin, these links could hide the real nccl-tests from a user who has both.
nccl_tests=libexec/infiniccl/nccl-tests

profile=(--release)
for flag; do
    case $flag in --profile | --profile=* | --release | -r) profile=() ;; esac
done

# InfiniCore has another library of our name, and its header is one directory above ours.
if grep -qs infiniStatus_t -- "$prefix/include/infiniccl.h"; then
    fail "$prefix holds InfiniCore's libinfiniccl.so, which ours cannot replace; choose another prefix"
fi

# A prefix that cannot be written should not cost a build first.
for directory in "$prefix"/{bin,include/infiniccl,lib/pkgconfig,lib/cmake/InfiniCCL,share/man/man1} \
    "$prefix/$nccl_tests" "$prefix/lib/infiniccl" \
    "$prefix"/share/{bash-completion/completions,fish/vendor_completions.d,zsh/site-functions}; do
    mkdir -p -- "$directory"
    [[ -w $directory ]] || fail "cannot write to $directory"
done

# Cargo's messages say where it put each file, whatever the flags and its configuration are.
messages=$("${CARGO:-cargo}" build --manifest-path "$root/Cargo.toml" -p iccl-capi -p iccl-cli -p iccl-nccl \
    --features iccl-cli/manuals --message-format json-render-diagnostics "${profile[@]}" "$@")

# Prints the path of the built file whose name matches $1.
built() {
    local path
    path=$(sed -nE 's#.*"filenames":\[([^]]*,)?"(([^"\\]|\\.)*/'"$1"')"[],].*#\2#p' <<<"$messages")
    [[ -n $path ]] || fail "cargo did not build $1"
    sed -E 's/\\(.)/\1/g' <<<"$path"
}

# Prints, a line each, the entries of the list $1 of every build script.
linked() {
    sed -nE 's/.*"'"$1"'":\[([^]]+)\].*/\1/p' <<<"$messages" | tr , '\n' | tr -d '"'
}

# The archive needs what Rust's standard library does, and the shared libraries of any feature.
static_libs=$({
    linked linked_paths | sed -E '\#/build/[^/]+/out#d; s/^([a-z]+=)?/-L/'
    linked linked_libs | sed -E '/^static[=:]/d; s/^(dylib=)?/-l/'
    echo -lpthread -ldl -lm -lrt -lutil
} | paste -sd ' ')
version=$(sed -nE 's/^#define INFINICCL_(MAJOR|MINOR|PATCH) //p' \
    "$capi/include/infiniccl/infiniccl.h" | paste -sd .)
soname=libinfiniccl.so.${version%%.*}

# Installs standard input as $2 with mode $1. A rename leaves running programs their old file.
put() {
    local target=$prefix/$2
    install -m "$1" -- /dev/stdin "$target.$$"
    mv -fT -- "$target.$$" "$target"
}

# Makes $2 a symbolic link to $1. With a rename, there is no moment at which $2 is missing.
put_link() {
    local target=$prefix/$2
    ln -sfT -- "$1" "$target.$$"
    mv -fT -- "$target.$$" "$target"
}

# Prints the template $1 with its placeholders filled in.
fill() {
    local text
    text=$(<"$capi/packaging/$1.in")
    text=${text//@VERSION@/"$version"}
    text=${text//@SONAME@/"$soname"}
    echo "${text//@STATIC_LIBS@/"$static_libs"}"
}

# Everything is found before anything is replaced.
icclrun=$(built icclrun)
bench=$(built iccl-bench)
shared=$(built libinfiniccl.so)
archive=$(built libinfiniccl.a)
drop_in=$(built libinfiniccl_nccl.so)
write_manuals=$(built iccl-manuals)
share=$(mktemp -d)
trap 'rm -rf -- "$share"' EXIT
# A build for another architecture cannot run here, and is of use without these files.
"$write_manuals" "$share" || echo "$0: warning: cannot generate man pages and completions" >&2

put 755 bin/icclrun <"$icclrun"
put 755 bin/iccl-bench <"$bench"
for name in {all_reduce,all_gather,broadcast,reduce,reduce_scatter,alltoall,gather,scatter,sendrecv}_perf{,_mpi}; do
    put_link ../../../bin/iccl-bench "$nccl_tests/$name"
done
put 755 "lib/libinfiniccl.so.$version" <"$shared"
put_link "libinfiniccl.so.$version" "lib/$soname"
# The linker looks for this name, and so do programs that were linked to an unversioned library.
put_link "$soname" lib/libinfiniccl.so
put 644 lib/libinfiniccl.a <"$archive"
# In lib, the loader would give it to every program that uses NCCL.
put 755 lib/infiniccl/libnccl.so.2 <"$drop_in"
put_link libnccl.so.2 lib/infiniccl/libnccl.so
for header in "$capi"/include/infiniccl/*.h; do
    put 644 "include/infiniccl/${header##*/}" <"$header"
done
fill infiniccl.pc | put 644 lib/pkgconfig/infiniccl.pc
for file in InfiniCCLConfig.cmake InfiniCCLConfigVersion.cmake; do
    fill $file | put 644 lib/cmake/InfiniCCL/$file
done
find "$share" -type f -printf '%P\n' | while read -r file; do
    put 644 "share/$file" <"$share/$file"
done
echo "Installed InfiniCCL $version in $prefix"
