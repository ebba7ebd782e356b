//! `icclrun`: starts the ranks of a job.

#![allow(clippy::print_stderr, reason = "this is a program")]

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use iccl_cli::{Job, Options};
use iccl_core::{MAX_RANKS, Result};

/// Starts the ranks of a job, passes on their output and signals, and leaves nothing behind.
#[derive(Parser)]
#[command(name = "icclrun", version)]
struct Arguments {
    /// Start N ranks on this host
    #[arg(short = 'n', value_name = "N", value_parser = parse_ranks)]
    ranks: usize,

    /// Start each line of output with its rank
    #[arg(long)]
    label: bool,

    /// Let every rank use every CPU
    #[arg(long)]
    no_pin: bool,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("a job has 1 to {MAX_RANKS} ranks"))
}

fn run(arguments: Arguments) -> Result<ExitCode> {
    comm::init_logging()?;
    let options = Options { pin: !arguments.no_pin, label: arguments.label };
    Job { ranks: arguments.ranks, command: arguments.command, options }.run()
}

fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("icclrun: {error}");
        ExitCode::FAILURE
    })
}
