//! Starts the ranks of a job and sees them through, for `icclrun` and `iccl-bench`.
//!
//! ```text
//! supervisor ── keeper ── agent ─┬─ rank 0
//!     │                          └─ rank 1
//!     └── ssh ── keeper ── agent ── rank 2
//! ```
//!
//! The *supervisor* is the process that the user started. It owns the terminal, takes signals,
//! prints output and makes every decision. An *agent* on each host starts that host's ranks, carries
//! out the supervisor's orders, and ends the ranks if the supervisor goes away. Its *keeper* only
//! waits, so that whichever of the three is killed, another is left to clear up.
//!
//! On a cluster, a [`Plan`] holds the commands that build on each node and start the job: through
//! agents, or through an `mpirun`. Under both, a rank starts as a short script that sets its node's
//! variables and finds the program there.
//!
//! This crate is internal. Only the command lines are public.

mod agent;
mod cluster;
mod job;
mod plan;
mod supervisor;
mod sys;
mod variables;
mod wire;

pub use agent::serve_as_agent;
pub use cluster::{Cluster, Problem};
pub use job::{Job, Options};
pub use plan::{Build, ClusterJob, Launcher, Plan};
