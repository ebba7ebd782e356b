//! `iccl-bench`: times the operations and checks their results, in the manner of nccl-tests.

mod buffers;
mod calls;
mod case;
mod check;
mod experts;
mod one_sided;
mod operation;
mod options;
mod report;
mod sweep;
mod timing;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;
use std::{env, iter, thread};

use clap::Parser;
use comm::{Config, ErrorKind, ReduceOp, Result, World};
use iccl_cli::Job;
use iccl_core::{Context, Fault};

use crate::options::Options;

#[allow(clippy::print_stderr, reason = "this is the program's one way to fail")]
fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("iccl-bench: {error}");
        // Bad usage has the status that clap gives it.
        let is_usage = matches!(error.kind(), ErrorKind::InvalidUsage | ErrorKind::InvalidSetting);
        ExitCode::from(if is_usage { 2 } else { 1 })
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    comm::init_logging()?;
    let world = World::detect()?;
    let Some(launcher) = world.launcher() else { return start_ranks(options) };
    if let Some(ranks) = options.ranks.filter(|&ranks| ranks != world.size()) {
        let problem = format!("--ranks is {ranks}, but {launcher} started {}", world.size());
        return Err(Fault::Usage(problem).into());
    }
    options.check(world.size())?;

    let config = options.timeout.into_iter().fold(Config::new(), Config::timeout);
    let start = Instant::now();
    let comm = config.world()?;
    let mut join_ms = [1e3 * start.elapsed().as_secs_f64()];
    comm.all_reduce_in_place(&mut join_ms, ReduceOp::Max)?;
    if options.algorithms {
        let table = if comm.rank() == 0 { comm.algorithms() } else { String::new() };
        return io::stdout()
            .write_all(table.as_bytes())
            .context("print")
            .map(|()| ExitCode::SUCCESS);
    }
    let wrong = match options.experts.is_empty() {
        true if options.one_sided => one_sided::run(&comm, options)?,
        true => sweep::run(&comm, options, join_ms[0])?,
        false => experts::run(&comm, options)?,
    };
    Ok(if wrong == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs this command line again on each rank of a job.
fn start_ranks(options: &Options) -> Result<ExitCode> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let ranks = options.ranks.unwrap_or(cores.clamp(2, 8));
    // Refused here, a mistake is reported once instead of by every rank.
    options.check(ranks)?;
    let program = OsString::from(env::current_exe().context("find this program")?);
    Job::new(ranks, iter::once(program).chain(env::args_os().skip(1))).run()
}
