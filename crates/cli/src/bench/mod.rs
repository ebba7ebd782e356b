//! `iccl-bench`: times the operations and checks their results, in the manner of nccl-tests.

mod buffers;
mod calls;
mod case;
mod check;
mod experts;
mod links;
mod nccl_tests;
mod one_sided;
mod operation;
mod options;
mod processes;
mod report;
mod sweep;
mod timing;
mod values;

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Instant;
use std::{env, thread};

use comm::{Config, Device, ErrorKind, ReduceOp, Result, World};
use iccl_core::{Context, ErrorDetail};

use self::nccl_tests::{Program, Variables};
pub(crate) use self::options::Options;
use crate::agent::{LIST_DEVICES_FLAG, list_devices};
use crate::job::Job;

/// The hidden first flag of the ranks that the benchmark starts itself. Its value is the name under
/// which the user started it.
const RANK_OF_FLAG: &str = "--rank-of";

/// Runs `iccl-bench` as this process's program, and returns its exit status. `words` are a
/// [`command_line`](crate::command_line).
#[allow(clippy::print_stderr, reason = "this is the program's one way to fail")]
pub fn iccl_bench(words: &[OsString]) -> u8 {
    let (mut options, is_own_rank) = match words {
        [_, flag] if flag == LIST_DEVICES_FLAG => return list_devices(),
        [path, flag, name, arguments @ ..] if flag == RANK_OF_FLAG => {
            let words = [path].into_iter().chain(arguments).cloned().collect();
            (Options::new(words, Program::at(name)), true)
        }
        _ => {
            // A link to the executable leaves its name in the process's first argument, and a link
            // to the Python package's script leaves it in the first word.
            let mut names = env::args_os().take(1).chain(words.first().cloned());
            (Options::new(words.into(), names.find_map(|name| Program::at(&name))), false)
        }
    };
    let mut rank = None;
    run(&mut options, is_own_rank, &mut rank).unwrap_or_else(|error| {
        // In one write, since all ranks may share the stream.
        let who = rank.map(|rank| format!("rank {rank}: ")).unwrap_or_default();
        let line = format!("{}: {who}{error}\n", options.name());
        eprint!("{line}");
        // A usage error has the same status as clap's.
        let is_usage = matches!(error.kind(), ErrorKind::InvalidUsage | ErrorKind::InvalidSetting);
        if is_usage { 2 } else { 1 }
    })
}

/// Sets `rank` once this process is known to be one.
fn run(options: &mut Options, is_own_rank: bool, rank: &mut Option<usize>) -> Result<u8> {
    comm::init_logging_or(comm::ByDefault::Warnings)?;
    options.variables = Variables::from_env()?;
    let world = World::detect()?;
    let size = world.size();
    // Scripts for nccl-tests also ask for several ranks in a process, as `srun -n 1 ... -g 8` does.
    let per_process = if is_own_rank { 1 } else { options.nccl_tests.ranks() };
    let Some(launcher) = world.launcher().filter(|_| size > 1 || per_process == 1) else {
        return start_ranks(options);
    };
    *rank = Some(world.rank());
    if let Some(ranks) = options.ranks.filter(|&ranks| ranks != size) {
        return usage(format!("--ranks is {ranks}, but {launcher} started {size}"));
    }
    if per_process > 1 {
        return usage(format!(
            "--ngpus and --nthreads ask for {per_process} ranks in each process, but a rank is a \
             process with one device; leave both at 1, and have {launcher} start {} processes",
            per_process.saturating_mul(size)
        ));
    }
    options.check(size)?;
    measure(options, if is_own_rank { world.rank() } else { 0 })
}

/// Joins the other ranks and measures. `device_offset` is added to `NCCL_TESTS_DEVICE`.
fn measure(options: &Options, device_offset: usize) -> Result<u8> {
    let mut config = Config::new();
    if let Some(timeout) = options.timeout {
        config = config.timeout(timeout);
    }
    if options.links.links {
        config = config.device(Device::CPU);
    } else if let Some(first) = options.variables.first_device {
        config = config.device_index(first.saturating_add(device_offset));
    }
    let start = Instant::now();
    let comm = config.world()?;
    let mut join_ms = [1e3 * start.elapsed().as_secs_f64()];
    if options.links.links {
        links::shorten_timeout(&comm, options)?;
    }
    comm.all_reduce_in_place(&mut join_ms, ReduceOp::Max)?;
    let status = |wrong: u64| u8::from(wrong != 0);
    if options.algorithms {
        let path = comm.network_path().map(|path| format!("# network path: {path}\n"));
        let table = path.unwrap_or_default() + &comm.algorithms();
        let table = if comm.rank() == 0 { &table } else { "" };
        io::stdout().write_all(table.as_bytes()).context("print").map(|()| 0)
    } else if !options.experts.is_empty() {
        experts::run(&comm, options).map(status)
    } else if options.one_sided {
        one_sided::run(&comm, options).map(status)
    } else if options.links.links {
        links::run(&comm, options, join_ms[0])
    } else {
        sweep::run(&comm, options, join_ms[0])
    }
}

/// Runs this command line again on each rank of a job.
fn start_ranks(options: &Options) -> Result<u8> {
    let ranks = match (options.ranks, options.nccl_tests.ranks()) {
        (Some(ranks), asked) if asked > 1 && asked != ranks => {
            return usage(format!(
                "--ranks is {ranks}, but --ngpus and --nthreads ask for {asked}"
            ));
        }
        (Some(ranks), _) => ranks,
        (None, 1) if options.program.is_none() => {
            thread::available_parallelism().map_or(1, usize::from).clamp(2, 8)
        }
        (None, asked) => asked,
    };
    // Checking here reports a mistake once, instead of on every rank.
    options.check(ranks)?;
    let mut words = options.words.clone();
    words.splice(1..1, [RANK_OF_FLAG, options.name()].map(OsString::from));
    Job::of_this_program(ranks, &words).run()
}

fn usage<T>(problem: String) -> Result<T> {
    Err(ErrorDetail::Usage(problem).into())
}
