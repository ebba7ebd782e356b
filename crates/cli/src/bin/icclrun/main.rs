//! `icclrun`: starts the ranks of a job.

#![allow(clippy::print_stderr, reason = "this is a program")]

mod info;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use iccl_cli::{Cluster, ClusterJob, Job, Launcher, Options};
use iccl_core::{Context, Fault, MAX_RANKS, Result};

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

fn run(arguments: Arguments) -> Result<ExitCode> {
    if !arguments.info {
        comm::init_logging()?;
    }
    let options = Options {
        pin: !arguments.no_pin,
        label: arguments.label,
        keep_going: arguments.keep_going,
    };
    if arguments.info {
        print(&info::report())
    } else if arguments.agent {
        iccl_cli::serve_as_agent().map(|()| ExitCode::SUCCESS)
    } else if let Some(ranks) = arguments.ranks {
        Job { ranks, command: arguments.command, options }.run()
    } else {
        run_on_cluster(arguments, options)
    }
}

fn run_on_cluster(arguments: Arguments, options: Options) -> Result<ExitCode> {
    let Arguments { config, launcher, build, dry_run, command, .. } = arguments;
    if config.is_none() && !Path::new(DEFAULT_CONFIG).exists() {
        let problem =
            format!("give -n N or --config FILE, since there is no {DEFAULT_CONFIG} here");
        Arguments::command().error(clap::error::ErrorKind::MissingRequiredArgument, problem).exit();
    }
    let cluster = Cluster::read(&config.unwrap_or(DEFAULT_CONFIG.into()))?;
    let command = command.into_iter().map(OsString::into_string).collect::<Result<_, _>>();
    let command = command.map_err(|word| Fault::Usage(format!("{word:?} is not UTF-8 text")))?;
    let plan = ClusterJob { cluster, launcher, build, command, options }.plan()?;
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

fn print(text: &str) -> Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("print"),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("icclrun: {error}");
        ExitCode::FAILURE
    })
}
