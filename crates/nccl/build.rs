//! Sets how the shared library is linked.

fn main() {
    // With NCCL's SONAME, a preloaded copy also answers each later request for that name.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl.so.2");
    // Our threads and fork handlers would outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
