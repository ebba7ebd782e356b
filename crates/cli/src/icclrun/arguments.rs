//! The command line. It also accepts the spellings of `mpirun` and of InfiniCCL's `icclrun`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{ArgGroup, CommandFactory, Parser, ValueEnum, ValueHint};
use iccl_core::MAX_RANKS;

use crate::plan::Launcher;
use crate::replace_backends;

/// The cluster file when no flag says where to run.
const DEFAULT_CONFIG: &str = "cluster.yaml";

/// What only makes sense when a job is started.
const LAUNCH_ARGUMENTS: [&str; 6] =
    ["ranks", "host_list", "config", "launcher", "build", "command"];

/// Starts the ranks of a job, forwards their output and signals, and cleans up after them.
#[derive(Parser)]
#[command(name = "icclrun", version, arg_required_else_help = true)]
#[command(group = ArgGroup::new("host_list").conflicts_with_all(["config", "build"]))]
pub(crate) struct Arguments {
    /// Start N ranks, on this host unless hosts are given; also -np
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = parse_ranks)]
    #[arg(conflicts_with_all = ["config", "build"])]
    pub(super) ranks: Option<usize>,

    /// Start ranks on these hosts, over SSH
    #[arg(
        short = 'H',
        long,
        alias = "hosts",
        value_name = "HOST[:SLOTS],...",
        value_hint = ValueHint::Hostname,
        group = "host_list"
    )]
    pub(super) host: Vec<String>,

    /// Start ranks on the hosts in an Open MPI or MPICH host file, over SSH
    #[arg(short = 'f', long, alias = "machinefile", value_name = "FILE", group = "host_list")]
    pub(super) hostfile: Option<PathBuf>,

    /// Start ranks on the nodes of a cluster file [default: cluster.yaml]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The launcher that starts ranks on the nodes of a cluster file [default: ompi]
    #[arg(long, value_enum, ignore_case = true)]
    launcher: Option<Launcher>,

    /// Build the library and the project on every node first
    #[arg(long)]
    pub(super) build: bool,

    /// Print the commands for the nodes instead of running them
    #[arg(long)]
    pub(super) dry_run: bool,

    /// Set an environment variable on every rank, to VALUE or to its current value
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    pub(super) exports: Vec<OsString>,

    /// Use InfiniCCL where a PyTorch program asks for these backends: gloo, nccl or gloo,nccl
    #[arg(long, value_name = "NAMES", value_parser = replace_backends::parse_flag)]
    replace_backends: Option<OsString>,

    /// Use InfiniCCL where the program calls NCCL, by preloading the drop-in libnccl.so.2
    #[arg(long)]
    pub(super) nccl: bool,

    /// Print the path of the drop-in libnccl.so.2, for LD_PRELOAD under another launcher
    #[arg(long, exclusive = true)]
    pub(super) nccl_path: bool,

    /// Start each line of output with its rank
    #[arg(long)]
    pub(super) label: bool,

    /// Also write each rank's output to DIR/rank-N.log on this host
    #[arg(long, alias = "output-filename", value_name = "DIR")]
    pub(super) log_dir: Option<PathBuf>,

    /// Do not pin ranks to CPUs
    #[arg(long)]
    pub(super) no_pin: bool,

    /// Keep the other ranks running when one fails; the job succeeds if the last rank to exit does
    #[arg(long)]
    pub(super) keep_going: bool,

    /// Start a replacement for a rank that fails, up to N times for each rank, while the others
    /// keep running
    #[arg(long, alias = "max_restarts", value_name = "N", default_value_t = 0)]
    pub(super) max_restarts: u32,

    /// With --max-restarts, start the ranks of a lost host on the next of these hosts
    #[arg(long, value_name = "HOST,...", value_hint = ValueHint::Hostname)]
    pub(super) spare_hosts: Vec<String>,

    /// How long ranks may keep running after a signal before they are terminated [default: 30]
    #[arg(long, alias = "grace-period", value_name = "SECONDS", value_parser = parse_seconds)]
    pub(super) grace: Option<Duration>,

    /// Print this build's features and the devices, libraries and settings that it finds
    #[arg(long, exclusive = true)]
    pub(super) info: bool,

    /// Ask your jobs on this host, or that of one process, where their ranks are and who waits for whom
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(conflicts_with_all = LAUNCH_ARGUMENTS)]
    pub(super) status: Option<Option<u32>>,

    /// Print the status as JSON
    #[arg(long, requires = "status", conflicts_with_all = LAUNCH_ARGUMENTS)]
    pub(super) json: bool,

    /// Run as the agent of the icclrun at the other end of the standard streams
    #[arg(long, hide = true, exclusive = true)]
    pub(super) agent: bool,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    #[arg(required_unless_present_any = ["build", "agent", "info", "nccl_path", "status"])]
    pub(super) command: Vec<OsString>,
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

impl Arguments {
    /// Parses `words`, or prints the error and exits.
    pub(super) fn read(words: &[OsString]) -> Self {
        let (words, is_separated) = with_two_dashes(words);
        let mut arguments = Self::parse_from(words);
        if arguments.uses_cluster_file() && !is_separated {
            arguments.take_trailing_flags();
        }
        if let Some(problem) = arguments.problem() {
            Self::command().error(ErrorKind::ArgumentConflict, problem).exit();
        }
        arguments.exports.extend(arguments.replace_backends.take());
        arguments
    }

    pub(super) fn has_host_list(&self) -> bool {
        !self.host.is_empty() || self.hostfile.is_some()
    }

    fn uses_cluster_file(&self) -> bool {
        let is_launch = !(self.info || self.nccl_path || self.agent || self.status.is_some());
        is_launch && self.ranks.is_none() && !self.has_host_list()
    }

    pub(super) fn config(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG))
    }

    /// The launcher for a cluster file.
    pub(super) fn launcher(&self) -> Launcher {
        self.launcher.unwrap_or(Launcher::Ompi)
    }

    /// Why the flags cannot be used together, if that is so.
    fn problem(&self) -> Option<String> {
        let is_ssh = self.launcher == Some(Launcher::Ssh);
        let has_spares = !self.spare_hosts.is_empty();
        let problem = if has_spares && self.max_restarts == 0 {
            "--spare-hosts needs --max-restarts N, with N at least 1"
        } else if has_spares && self.ranks.is_some() && !self.has_host_list() {
            "--spare-hosts needs --host, --hostfile or a cluster file: -n alone starts ranks on \
             this host"
        } else if self.has_host_list() {
            if is_ssh || self.launcher.is_none() {
                return None;
            }
            "--host and --hostfile need --launcher ssh, their default; for mpirun, list the hosts \
             in a cluster file"
        } else if !self.uses_cluster_file() {
            if self.launcher.is_none() && !self.dry_run {
                return None;
            }
            "-n alone starts ranks on this host, and cannot be used with --launcher or --dry-run"
        } else if self.config.is_none() && !self.config().exists() {
            return Some(format!(
                "give -n N or --config FILE, since there is no {DEFAULT_CONFIG} here"
            ));
        } else if self.grace.is_some() && !is_ssh {
            "--grace needs --launcher ssh: otherwise icclrun becomes mpirun or the program, and \
             no longer takes signals"
        } else if self.max_restarts > 0 && !is_ssh {
            "--max-restarts needs --launcher ssh: otherwise icclrun becomes mpirun or the program, \
             and cannot start a replacement"
        } else if self.log_dir.is_some() && !is_ssh {
            "--log-dir needs --launcher ssh: otherwise icclrun becomes mpirun or the program, and \
             never sees the output"
        } else {
            return None;
        };
        Some(problem.into())
    }

    /// InfiniCCL's `icclrun` also accepts its three flags after the program. So do we, unless the
    /// same flag was given before the program, or its value shows that it is the program's.
    fn take_trailing_flags(&mut self) {
        let mut index = 1;
        while let Some(word) = self.command.get(index).filter(|&word| word != "--") {
            let word = word.to_string_lossy().into_owned();
            let (flag, value, words) = match word.split_once('=') {
                Some((flag, value)) => (flag, Some(value.into()), 1),
                None => (&*word, self.command.get(index + 1).cloned(), 2),
            };
            let taken = match flag {
                "--build" if word == flag && !self.build => {
                    self.build = true;
                    Some(1)
                }
                "--launcher" if self.launcher.is_none() => {
                    let parse = |name: OsString| Launcher::from_str(name.to_str()?, false).ok();
                    self.launcher = value.and_then(parse);
                    self.launcher.map(|_| words)
                }
                "--config" | "-c" if self.config.is_none() => {
                    self.config = value.map(PathBuf::from).filter(|path| is_cluster_file(path));
                    self.config.as_ref().map(|_| words)
                }
                _ => None,
            };
            match taken {
                Some(count) => {
                    self.command.drain(index..index + count);
                    eprintln!(
                        "icclrun: taking {flag} as icclrun's own; if it is the program's, put -- \
                         ahead of the program"
                    );
                }
                None => index += 1,
            }
        }
    }
}

/// Whether `path` is meant as the cluster file, even if it has mistakes.
fn is_cluster_file(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = |file: File| file.take(1 << 20).read_to_end(&mut start);
    let read: io::Result<_> = if path.is_file() { File::open(path).and_then(read) } else { Ok(0) };
    read.is_ok() && String::from_utf8_lossy(&start).contains("common_dir")
}

/// Adds a second dash to long flags that have only one, as in `-np 4`, up to the program's name.
/// Also returns whether `--` ends those flags.
fn with_two_dashes(words: &[OsString]) -> (Vec<OsString>, bool) {
    let command = Arguments::command();
    let mut words = words.to_vec();
    let mut index = 1;
    while let Some(word) = words.get(index).map(|word| word.to_string_lossy().into_owned()) {
        if word == "--" || !word.starts_with('-') {
            return (words, word == "--");
        }
        let text = word.trim_start_matches('-');
        let name = text.split_once('=').map_or(text, |(name, _)| name);
        let long = command.get_arguments().find(|flag| {
            flag.get_long() == Some(name)
                || flag.get_all_aliases().is_some_and(|it| it.contains(&name))
        });
        if long.is_some() && !word.starts_with("--") {
            words[index] = [OsString::from("-"), words[index].clone()].join("".as_ref());
        }
        let short = || command.get_arguments().find(|flag| flag.get_short() == name.parse().ok());
        let flag = long.or_else(|| short().filter(|_| name.len() == 1));
        let has_value = name == text && flag.is_some_and(|flag| flag.get_action().takes_values());
        index += 1 + usize::from(has_value);
    }
    (words, false)
}
