//! `icclrun`: starts the ranks of a job.

#![allow(clippy::print_stderr, reason = "this is a program")]

mod info;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{CommandFactory, Parser};
use iccl_core::{Context, Fault, MAX_RANKS, Result};

use crate::agent::serve_as_agent;
use crate::cluster::Cluster;
use crate::job::{Job, Options};
use crate::plan::{ClusterJob, Launcher};

/// The cluster file when neither `-n` nor `--config` is given.
const DEFAULT_CONFIG: &str = "cluster.yaml";

/// Starts the ranks of a job, passes on their output and signals, and leaves nothing behind.
#[derive(Parser)]
#[command(name = "icclrun", version, arg_required_else_help = true)]
struct Arguments {
    /// Start N ranks on this host
    #[arg(short = 'n', value_name = "N", value_parser = parse_ranks)]
    #[arg(conflicts_with_all = ["config", "launcher", "build", "dry_run"])]
    ranks: Option<usize>,

    /// Start ranks on the nodes of a cluster file [default: cluster.yaml]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// What starts the ranks on the nodes
    #[arg(long, value_enum, ignore_case = true, default_value_t = Launcher::Ompi)]
    launcher: Launcher,

    /// Build the library and the project on every node first
    #[arg(long)]
    build: bool,

    /// Print the commands for the nodes instead of running them
    #[arg(long)]
    dry_run: bool,

    /// Start each line of output with its rank
    #[arg(long)]
    label: bool,

    /// Let every rank use every CPU
    #[arg(long)]
    no_pin: bool,

    /// Let the other ranks go on when one fails; the job succeeds if the last rank to end does
    #[arg(long)]
    keep_going: bool,

    /// How long ranks have after a signal, before they may be ended [default: 30]
    #[arg(long, alias = "grace-period", value_name = "SECONDS", value_parser = parse_seconds)]
    grace: Option<Duration>,

    /// Print what this build has and finds here, for a bug report
    #[arg(long, exclusive = true)]
    info: bool,

    /// Look after one node's ranks for the icclrun at the other end of the standard streams
    #[arg(long, hide = true, exclusive = true)]
    agent: bool,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true)]
    #[arg(required_unless_present_any = ["build", "agent", "info"])]
    command: Vec<OsString>,
}

fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("a job has 1 to {MAX_RANKS} ranks"))
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    let seconds = number.and_then(|number| Duration::try_from_secs_f64(number).ok());
    seconds.ok_or("it accepts a number of seconds, such as 120 or 0.5")
}

fn run(icclrun: PathBuf, arguments: Arguments) -> Result<u8> {
    if !arguments.info {
        comm::init_logging_or(comm::ByDefault::Warnings)?;
    }
    let options = Options {
        pin: !arguments.no_pin,
        label: arguments.label,
        keep_going: arguments.keep_going,
        grace: arguments.grace.unwrap_or(Options::default().grace),
    };
    if arguments.info {
        print(&info::report())
    } else if arguments.agent {
        serve_as_agent().map(|()| 0)
    } else if let Some(ranks) = arguments.ranks {
        Job { ranks, command: arguments.command, options }.run()
    } else {
        run_on_cluster(icclrun, arguments, options)
    }
}

fn run_on_cluster(icclrun: PathBuf, arguments: Arguments, options: Options) -> Result<u8> {
    let Arguments { config, launcher, build, dry_run, command, .. } = arguments;
    if config.is_none() && !Path::new(DEFAULT_CONFIG).exists() {
        let problem =
            format!("give -n N or --config FILE, since there is no {DEFAULT_CONFIG} here");
        Arguments::command().error(clap::error::ErrorKind::MissingRequiredArgument, problem).exit();
    }
    let cluster = Cluster::read(&config.unwrap_or(DEFAULT_CONFIG.into()))?;
    let command = command.into_iter().map(OsString::into_string).collect::<Result<_, _>>();
    let command = command.map_err(|word| Fault::Usage(format!("{word:?} is not UTF-8 text")))?;
    let plan = ClusterJob { icclrun, cluster, launcher, build, command, options }.plan()?;
    for note in &plan.notes {
        eprintln!("icclrun: {note}");
    }
    if dry_run {
        return print(&plan.to_string());
    }
    for build in &plan.builds {
        eprintln!("icclrun: building on {}", build.node);
        build.run()?;
    }
    plan.launch()
}

fn print(text: &str) -> Result<u8> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("print"),
        _ => Ok(0),
    }
}

/// Runs `icclrun` as this process's program, and returns its exit status. `words` are a
/// [`command_line`](crate::command_line).
pub(crate) fn icclrun(words: &[OsString]) -> u8 {
    let program = words.first().map(PathBuf::from).unwrap_or_default();
    run(program, Arguments::parse_from(words)).unwrap_or_else(|error| {
        eprintln!("icclrun: {error}");
        1
    })
}
