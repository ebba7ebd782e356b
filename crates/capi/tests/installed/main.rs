//! The library as C and C++ programs meet it: installed by the script, and run by `icclrun`.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod abi;
mod behaviour;
mod cluster;
mod drop_in;
mod log;
mod manual;
mod nccl_clients;
mod packaging;
mod prefix;
