//! `--build`: installs the library on a node, then builds the project there.

use std::env;
use std::process::Stdio;

use iccl_core::{Context, Fault, Result};

use super::features::{self, Features};
use super::reach::{RemoteShell, Site};
use super::shell::{self, Invocation, join, path, quote};
use super::{ClusterJob, Launcher, rank};
use crate::cluster::{Cluster, Node};
use crate::variables;

/// What the `cmake_flags` of InfiniCCL's template hold, and CMake refuses.
const PLACEHOLDER: &str = "-D...";

/// The build on one node.
pub(crate) struct Build {
    /// The node's `ip`.
    pub node: String,
    pub(super) invocation: Invocation,
}

impl Build {
    /// Builds, with the tools' output on standard error.
    ///
    /// # Errors
    ///
    /// If the node cannot be reached or the build fails.
    pub(crate) fn run(&self) -> Result<()> {
        let mut command = self.invocation.command();
        let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
        let status = status.context(format_args!("run {}", self.invocation.program()))?;
        let action = format!("build on node {}", self.node);
        let failed = || Fault::System { action, cause: status.to_string() }.into();
        status.success().then_some(()).ok_or_else(failed)
    }
}

/// The builds run one after another, since nodes may share their directories.
pub(super) fn plan(
    job: &ClusterJob,
    sites: &[Site<'_>],
    remote: &RemoteShell,
    notes: &mut Vec<String>,
) -> Result<Vec<Build>> {
    let several_hosts = sites.iter().any(|site| site.address != sites[0].address);
    let mut builds = Vec::new();
    for &Site { node, local, .. } in sites {
        let mut flags = job.cluster.cmake_flags(node).to_vec();
        if flags.extract_if(.., |flag| flag == PLACEHOLDER).count() > 0 {
            notes.push(format!("`cmake_flags`: leaving out the placeholder `{PLACEHOLDER}`"));
        }
        let features = features::choose(node, &flags, notes)?;
        let under_mpi = matches!(job.launcher, Launcher::Ompi | Launcher::Mpich);
        if several_hosts && under_mpi && features.mpicc.is_none() {
            let advice =
                "add -DWITH_OMPI=ON or -DWITH_MPICH=ON to `cmake_flags` to use MPI's fabric";
            notes.push(format!("data will go between hosts over TCP; {advice}"));
        }
        let script = script(&job.cluster, node, &features, &flags);
        let words = if local {
            shell::sh(script)
        } else {
            // A login shell has the compilers and modules that the user has set up.
            let script = format!("{}\n{script}", shell::follow_us());
            remote.run(&job.cluster, node, &["bash".into(), "-lc".into(), script])
        };
        builds.push(Build { node: node.ip.clone(), invocation: Invocation::of(words) });
    }
    Ok(builds)
}

/// Assigns the variables that `build.sh` reads, and runs it.
fn script(cluster: &Cluster, node: &Node, features: &Features, flags: &[String]) -> String {
    let named =
        cluster.env(node).cloned().chain(env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        }));
    let named = named.filter(|(name, _)| variables::is_source(name));
    let named = named.map(|(_, value)| value).next();
    let our_source = env!("CARGO_MANIFEST_DIR").trim_end_matches("/crates/cli");

    let mut lines: Vec<_> = rank::exports(cluster, node).collect();
    lines.extend([
        format!("project={}", path(cluster.dir(node))),
        format!("prefix={}", path(&cluster.prefix(node))),
        format!("named_source={}", named.map(|source| path(&source)).unwrap_or_default()),
        format!("our_source={}", quote(our_source)),
        format!("type={}", quote(&node.kind)),
        format!("features={}", Vec::from_iter(features.names.iter().copied()).join(",")),
        format!("mpicc={}", features.mpicc.unwrap_or_default()),
        format!("set -- {}", join(flags)),
    ]);
    let steps = include_str!("build.sh").lines().map(str::trim);
    lines.extend(steps.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from));
    lines.join("\n")
}
