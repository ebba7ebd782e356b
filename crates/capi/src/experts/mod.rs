//! Expert parallelism.

pub mod config;

pub mod group;

pub mod steps;
