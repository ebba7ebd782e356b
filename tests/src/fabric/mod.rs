//! Jobs over libfabric, and over a stand-in that imitates stricter providers and injects faults.

mod counters;
pub mod zero_copy;

use std::ffi::CString;
use std::process::Command;
use std::sync::atomic::AtomicI64;

use tempfile::TempDir;

pub use self::counters::Counters;
use crate::Job;
use crate::command::output_of;

/// The providers that work on any machine.
pub const PROVIDERS: [&str; 2] = ["tcp", "sockets"];

/// `job`, with every rank reaching every other through `provider`.
pub fn forced(job: Job, provider: &str) -> Job {
    // Otherwise `sockets` spins for 10 ms after each message, and `tcp` clears 64 MiB an endpoint.
    let job = job.env("FI_SOCKETS_PE_WAITTIME", "0").env("FI_OFI_RXM_MSG_RX_SIZE", "64");
    // With the kernel's initial receive buffer, `sockets` can deadlock: see docs/clusters.md.
    let job = job.env("FI_SOCKETS_MAX_BUF_SZ", (4 << 20).to_string());
    job.env("FI_PROVIDER", provider).env("INFINICCL_TRANSPORT", "ofi")
}

/// A build of `standin.c`. That file describes its options.
pub struct StandIn(TempDir);

impl StandIn {
    /// Compiles it.
    pub fn build() -> Self {
        let directory = TempDir::with_prefix("iccl-fabric-").expect("a temporary directory");
        let real = output_of(Command::new("cc").arg("-print-file-name=libfabric.so.1"));
        let real = String::from_utf8(real.stdout).expect("a path");
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-Wno-deprecated-declarations"])
            .arg(format!("-DREAL_LIBFABRIC={:?}", real.trim()))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/fabric/standin.c"))
            .arg("-o")
            .arg(directory.path().join("libfabric.so.1"));
        let built = output_of(&mut cc);
        assert!(built.status.success(), "the stand-in needs libfabric's headers: {built:?}");
        Self(directory)
    }

    /// `job`, with this in place of libfabric.
    pub fn under(&self, job: Job) -> Job {
        job.env("LD_LIBRARY_PATH", self.0.path())
    }

    /// Returns the stand-in's variable `fabric_NAME`. Call it from a rank.
    pub fn counter(name: &str) -> &'static AtomicI64 {
        let name = CString::new(format!("fabric_{name}")).expect("a name");
        // SAFETY: the stand-in is never unloaded, and all its variables of that form are atomic longs.
        unsafe {
            let standin = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW);
            libc::dlsym(standin, name.as_ptr()).cast::<AtomicI64>().as_ref().expect("the stand-in")
        }
    }
}
