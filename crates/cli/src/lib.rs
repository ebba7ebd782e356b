//! Starts the ranks of a job and sees them through, for `icclrun` and `iccl-bench`.
//!
//! This crate is internal. Only the command lines are public.

mod job;

pub use job::Job;
