#!/usr/bin/env bash
# Builds the C library and the command lines, and installs them under PREFIX.
set -euo pipefail

usage="usage: $0 PREFIX [CARGO FLAGS]

Installs icclrun, iccl-bench, libinfiniccl, its headers, a pkg-config file and a CMake package.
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

profile=(--release)
for flag; do
    case $flag in --profile | --profile=* | --release | -r) profile=() ;; esac
done

# InfiniCore has another library of our name, and its header is one directory above ours.
if grep -qs infiniStatus_t -- "$prefix/include/infiniccl.h"; then
    fail "$prefix holds InfiniCore's libinfiniccl.so, which ours cannot replace; choose another prefix"
fi

# A prefix that cannot be written should not cost a build first.
for directory in "$prefix"/{bin,include/infiniccl,lib/pkgconfig,lib/cmake/InfiniCCL}; do
    mkdir -p -- "$directory"
    [[ -w $directory ]] || fail "cannot write to $directory"
done

# Cargo's messages say where it put each file, whatever the flags and its configuration are.
messages=$("${CARGO:-cargo}" build --manifest-path "$root/Cargo.toml" -p iccl-capi -p iccl-cli \
    --message-format json-render-diagnostics "${profile[@]}" "$@")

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

# Installs standard input as $2 with mode $1. A rename leaves running programs their old file.
put() {
    local target=$prefix/$2
    install -m "$1" -- /dev/stdin "$target.$$"
    mv -fT -- "$target.$$" "$target"
}

fill() {
    local text
    text=$(<"$capi/packaging/$1.in")
    text=${text//@VERSION@/"$version"}
    echo "${text//@STATIC_LIBS@/"$static_libs"}"
}

# Everything is found before anything is replaced.
icclrun=$(built icclrun)
bench=$(built iccl-bench)
shared=$(built libinfiniccl.so)
archive=$(built libinfiniccl.a)

put 755 bin/icclrun <"$icclrun"
put 755 bin/iccl-bench <"$bench"
put 755 lib/libinfiniccl.so <"$shared"
put 644 lib/libinfiniccl.a <"$archive"
for header in "$capi"/include/infiniccl/*.h; do
    put 644 "include/infiniccl/${header##*/}" <"$header"
done
fill infiniccl.pc | put 644 lib/pkgconfig/infiniccl.pc
for file in InfiniCCLConfig.cmake InfiniCCLConfigVersion.cmake; do
    fill $file | put 644 lib/cmake/InfiniCCL/$file
done
echo "Installed InfiniCCL $version in $prefix"
