//! Turns a cluster file and a program into the commands that build and start a job.

mod build;
mod call_back;
mod env;
mod features;
mod forwarding;
mod host_list;
mod mpirun;
mod node_script;
mod preload;
mod rank;
mod remote;
mod shell;
mod spares;
mod ssh;

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use iccl_core::{Context, ErrorDetail, RankList, Result};

pub(crate) use self::build::Build;
use self::env::EnvScripts;
pub(crate) use self::env::{EXPAND_FLAG, expand};
pub(crate) use self::host_list::ListedHost;
pub(crate) use self::preload::{PRELOAD_FLAG, print_preload};
use self::remote::RemoteShell;
use self::shell::Invocation;
use crate::cluster::Cluster;
use crate::job::Options;
use crate::supervisor::{self, RankBlock, Site};
use crate::variables::{self, SECRET};

/// What starts the ranks on a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Launcher {
    /// Open MPI's mpirun
    Ompi,
    /// The mpirun of MPICH or Intel MPI
    Mpich,
    /// icclrun itself, over SSH, without MPI
    Ssh,
    /// One process on this host, which makes its own ranks
    None,
}

/// A job on the nodes of a cluster file.
pub(crate) struct ClusterJob {
    /// The path to this executable, which the nodes may have too.
    pub icclrun: PathBuf,
    /// The nodes.
    pub cluster: Cluster,
    /// The hosts that can take the place of a lost node, with that node's settings.
    pub spares: Vec<ListedHost>,
    /// What starts the ranks.
    pub launcher: Launcher,
    /// Whether to build on every node first.
    pub build: bool,
    /// The program, then its arguments. If it is empty, nothing is started.
    pub command: Vec<String>,
    /// How to treat the ranks.
    pub options: Options,
}

/// What a [`ClusterJob`] will do. It prints as shell commands.
pub(crate) struct Plan {
    /// Notes and warnings to print before anything runs.
    pub notes: Vec<String>,
    /// To be run before [`Self::launch`].
    pub builds: Vec<Build>,
    start: Option<Start>,
    /// Each node, and the names in its `backend_env`. Their values are never printed.
    variables: Vec<(String, BTreeSet<String>)>,
    secret: Option<String>,
    options: Options,
}

enum Start {
    /// This process executes another program, such as `mpirun`.
    Exec(Invocation),
    Agents {
        blocks: Vec<RankBlock>,
        root: Option<String>,
    },
}

impl ClusterJob {
    /// Computes the commands. This resolves the nodes' names, but starts nothing.
    ///
    /// # Errors
    ///
    /// If the job asks for something that its launcher or this version cannot do.
    pub(crate) fn plan(&self) -> Result<Plan> {
        let locations = remote::locate(&self.cluster);
        let remote = RemoteShell::from_env()?;
        let mut notes = self.cluster.warnings();
        if self.options.keep_going && self.launcher != Launcher::Ssh {
            let problem = "--keep-going needs --launcher ssh: mpirun ends a job when a rank fails";
            return Err(ErrorDetail::Usage(problem.into()).into());
        }
        let builds = if self.build {
            build::plan(self, &locations, &remote, &mut notes)?
        } else {
            Vec::new()
        };
        let mut plan_start = |program: &str, args: &[String]| match self.launcher {
            Launcher::Ompi | Launcher::Mpich => {
                mpirun::plan(self, &locations, &remote, program, args, &mut notes).map(Start::Exec)
            }
            Launcher::Ssh => ssh::plan(self, &locations, &remote, program, args),
            Launcher::None => {
                let problem = "--launcher none runs on this host, which is none of the `nodes`";
                let location = locations
                    .iter()
                    .find(|location| location.local)
                    .ok_or(ErrorDetail::Usage(problem.into()))?;
                let scripts = EnvScripts::new(self, [location.node]);
                let words = rank::command(self, location.node, scripts.load(0), program, args);
                Ok(Start::Exec(Invocation {
                    private_env: scripts.variables,
                    ..Invocation::of(words)
                }))
            }
        };
        let start = match self.command.split_first() {
            Some((program, args)) => Some(plan_start(program, args)?),
            None => None,
        };
        let mut seen = HashSet::new();
        notes.retain(|note| seen.insert(note.clone()));
        let variables = locations.iter().map(|location| {
            let names = self.cluster.env(location.node).into_iter().map(|(name, _)| name.clone());
            (location.node.ip.clone(), names.collect())
        });
        let variables = variables.collect();
        let secret = env::secret(&self.cluster)?;
        Ok(Plan { notes, builds, start, variables, secret, options: self.options.clone() })
    }
}

impl Plan {
    /// Starts the job, as [`Job::run`](crate::job::Job::run) does. With a launcher other than `ssh`,
    /// this process becomes that launcher.
    ///
    /// # Errors
    ///
    /// If the launcher cannot be started.
    pub(crate) fn launch(self) -> Result<u8> {
        let invocation = match self.start {
            None => return Ok(0),
            Some(Start::Agents { blocks, root }) => {
                return supervisor::run(blocks, root, self.options);
            }
            Some(Start::Exec(invocation)) => invocation,
        };
        let mut command = invocation.command();
        // `mpirun` may forward an enclosing job's variables to other hosts, where ranks would take
        // them for this job's.
        for (name, _) in std::env::vars_os() {
            let is_own = command.get_envs().any(|(own, _)| own == name);
            if name.to_str().is_some_and(variables::is_placement) && !is_own {
                command.env_remove(name);
            }
        }
        let cause = command.envs(self.secret.map(|secret| (SECRET, secret))).exec();
        if cause.kind() == ErrorKind::NotFound {
            let advice = "install MPI, or pass --launcher ssh, which needs none";
            let problem = format!("{} is not in PATH; {advice}", invocation.program());
            return Err(ErrorDetail::Usage(problem).into());
        }
        Err(cause).context(format_args!("run {}", invocation.program()))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (node, names) in self.variables.iter().filter(|(_, names)| !names.is_empty()) {
            writeln!(f, "# backend_env on {node}: {}", shell::join(names))?;
        }
        for build in &self.builds {
            build.fmt(f)?;
        }
        let blocks = match &self.start {
            None => return Ok(()),
            Some(Start::Exec(invocation)) => return writeln!(f, "# start\n{invocation}"),
            Some(Start::Agents { blocks, .. }) => blocks,
        };
        let line =
            |words: &[std::ffi::OsString]| shell::join(words.iter().map(|w| w.to_string_lossy()));
        for RankBlock { node, placement, command, .. } in blocks {
            let Some(node) = node else { continue };
            if let Some(agent) = &node.agent {
                writeln!(f, "# agent on {}\n{}", node.name, line(agent))?;
            }
            let ranks = RankList(placement.ranks.clone().collect());
            writeln!(f, "# {ranks} on {}\n{}", node.name, line(command))?;
        }
        for Site { name, agent } in blocks.iter().take(1).flat_map(|block| &block.spares) {
            if let Some((name, agent)) = name.as_ref().zip(agent.as_ref()) {
                writeln!(f, "# agent on the spare {name}, once a host is lost\n{}", line(agent))?;
            }
        }
        Ok(())
    }
}
