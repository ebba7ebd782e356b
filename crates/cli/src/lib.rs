//! The launcher `icclrun` and the benchmark `iccl-bench`. Both are library functions, so that the
//! Python package can include them too.
//!
//! ```text
//! supervisor ── reaper ── agent ─┬─ rank 0
//!     │                          └─ rank 1
//!     └── ssh ── reaper ── agent ── rank 2
//! ```
//!
//! The *supervisor* is the process that the user started, like `mpirun`. It owns the terminal,
//! receives signals, prints output and makes every decision. An *agent* on each host, like Hydra's
//! proxy or `slurmstepd`, starts that host's ranks, carries out the supervisor's requests, and
//! terminates the ranks if the supervisor dies. The agent's parent, the *reaper*, only waits for
//! it. Whichever of the three is killed, another is left to clean up.
//!
//! A *host* is a machine, and a *node* is an entry of a cluster file; several nodes may be on one
//! host. For a cluster, a *plan* holds the commands that build on each node and start the job,
//! either through agents or through `mpirun`. In both cases a rank starts as a short shell script
//! that sets its node's variables and finds the program there. The variables are passed through the
//! environment, and the node's `icclrun` expands the `$NAME`s in them.
//!
//! This crate is internal. Only the command lines are public.

mod agent;
mod bench;
mod cluster;
mod drop_in;
mod icclrun;
mod job;
#[cfg(feature = "manuals")]
mod manuals;
mod plan;
mod protocol;
mod replace_backends;
mod supervisor;
mod sys;
mod variables;

use std::env;
use std::ffi::OsString;

pub use bench::iccl_bench;
pub use cluster::{Cluster, Diagnostic};
pub use drop_in::drop_in_path;
#[cfg(feature = "manuals")]
pub use manuals::write_manuals;
pub use replace_backends::replaced_backends;

/// Runs `icclrun` as this process's program, and returns its exit status. `words` are a
/// [`command_line`].
pub fn icclrun(words: &[OsString]) -> u8 {
    match words {
        [_, flag] if flag == plan::EXPAND_FLAG => plan::expand(),
        [_, flag] if flag == plan::PRELOAD_FLAG => plan::print_preload(),
        _ => icclrun::icclrun(words),
    }
}

/// This process's arguments, with a path to its executable in place of the first.
pub fn command_line() -> Vec<OsString> {
    let mut words = env::args_os();
    let name = words.next();
    env::current_exe().ok().map(OsString::from).or(name).into_iter().chain(words).collect()
}
