//! Shared support for the tests that run real processes.
//!
//! A *rig* is the environment that a job runs in, such as several simulated hosts. A *stand-in* is
//! a fake vendor library or libfabric provider.
//!
//! A [`Job`] starts the ranks of a program, and [`as_rank`] makes a program of a closure:
//!
//! ```no_run
//! use iccl_tests::{Job, as_rank};
//!
//! let program = as_rank(|| comm::Communicator::world().unwrap().barrier().unwrap());
//! Job::new(3, program).run().assert_success();
//! ```

pub mod arrays;
pub mod command;
pub mod conformance;
pub mod devices;
mod executor;
pub mod experts;
pub mod fabric;
mod floats;
mod guests;
mod hosts;
mod job;
pub mod launchers;
mod outcome;
pub mod permutation;
pub mod probe;
mod rank;
pub mod reproducible;
mod rig;
pub mod rma;

pub use executor::block_on;
pub use guests::{Guests, Libfabric};
pub use hosts::{Connection, Host, Hosts, Traffic};
pub use job::{Job, Running};
pub use outcome::{Ending, Outcome};
pub use rank::{as_rank, is_rank, raise};
pub use rig::Rig;

/// Whether `ICCL_TEST_FULL=1` asks for everything instead of a seeded sample.
pub fn is_full() -> bool {
    std::env::var_os("ICCL_TEST_FULL").is_some_and(|value| value == "1")
}
