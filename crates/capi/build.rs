//! How the shared library is linked.

fn main() {
    // InfiniCCL's soname has no version, and programs that were linked to it ask for that name.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libinfiniccl.so");
    // Our threads and fork handlers would outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
