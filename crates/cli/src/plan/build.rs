//! `--build`: installs the library on a node, then builds the project there.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::{ExitStatus, Stdio};

use iccl_core::{Context, Fault, Result};

use super::features::{self, Features};
use super::reach::{RemoteShell, Site};
use super::shell::{self, Invocation, export, join, path, quote};
use super::{ClusterJob, Launcher, env};
use crate::cluster::env::{Environment, Unusable, Variable};
use crate::cluster::{Cluster, Node};
use crate::variables;

/// What the `cmake_flags` of InfiniCCL's template hold, and CMake refuses.
const PLACEHOLDER: &str = "-D...";

/// Prints the environment behind a mark, since a login script may have printed something first.
const SHOW_ENVIRONMENT: &str = r"printf '\0icclrun\0' && exec env -0";

/// The build on one node.
pub(crate) struct Build {
    /// The node's `ip`.
    pub node: String,
    /// It reads the commands that set `variables` from its standard input.
    pub(super) invocation: Invocation,
    variables: Vec<Variable>,
    /// Runs [`SHOW_ENVIRONMENT`] as the build will be run.
    query: Invocation,
}

impl Build {
    /// Builds, with the tools' output on standard error.
    ///
    /// # Errors
    ///
    /// If the node cannot be reached, a variable has no value there, or the build fails.
    pub(crate) fn run(&self) -> Result<()> {
        let input = if self.variables.is_empty() { String::new() } else { self.exports()? };
        let action = format!("run {}", self.invocation.program());
        let child = self.invocation.command().stdin(Stdio::piped()).stdout(io::stderr()).spawn();
        let mut child = child.context(&action)?;
        // If the node does not take its input, its status says why.
        let _ = child.stdin.take().map(|mut pipe| pipe.write_all(input.as_bytes()));
        self.check(child.wait().context(action)?)
    }

    fn check(&self, status: ExitStatus) -> Result<()> {
        let action = format!("build on node {}", self.node);
        let failed = || Fault::System { action, cause: status.to_string() }.into();
        status.success().then_some(()).ok_or_else(failed)
    }

    /// The commands that set the variables. The node has no `icclrun` yet, so we ask for its
    /// environment and replace the names here.
    fn exports(&self) -> Result<String> {
        let (mut environment, mut left_out) = (self.environment()?, HashSet::new());
        let mut lines = vec!["_received=1".to_owned()];
        for variable @ (name, _) in &self.variables {
            match environment.set(variable) {
                Ok(None) => {}
                Ok(Some(value)) => {
                    lines.push(export(name, &value));
                    if variables::is_source(name) {
                        lines.push(format!("named_source={}", path(&value)));
                    }
                }
                Err(Unusable::Unset { name: used, .. })
                    if is_only_for_ranks(used) || left_out.contains(used) =>
                {
                    left_out.insert(name.as_str());
                }
                Err(problem) => {
                    return Err(Fault::Usage(format!("node {}: {problem}", self.node)).into());
                }
            }
        }
        Ok(lines.join("\n"))
    }

    fn environment(&self) -> Result<Environment> {
        let output = self.query.command().stdin(Stdio::null()).stderr(Stdio::inherit()).output();
        let output = output.context(format_args!("run {}", self.query.program()))?;
        self.check(output.status)?;
        let entries = output.stdout.split(|&byte| byte == 0).skip_while(|&it| it != b"icclrun");
        let pairs = entries.filter_map(|entry| {
            let mut parts = entry.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            Some((parts.next()?.into(), parts.next()?.into()))
        });
        Ok(Environment(pairs.collect()))
    }
}

/// Whether a launcher gives `name` to ranks. A build does without the variables that use it.
fn is_only_for_ranks(name: &str) -> bool {
    let prefixes = ["INFINICCL_", "MASTER_", "MPI_LOCAL", "OMPI_", "PMI_", "PMIX_", "SLURM_"];
    variables::is_placement(name) || prefixes.iter().any(|prefix| name.starts_with(prefix))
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
        let on_node = |script: &str| {
            Invocation::of(if local {
                shell::sh(script.into())
            } else {
                // A login shell has the compilers and modules that the user has set up.
                let script = format!("{}\n{script}", shell::follow_us());
                remote.run(&job.cluster, node, &["bash".into(), "-lc".into(), script])
            })
        };
        builds.push(Build {
            node: node.ip.clone(),
            invocation: on_node(&script(&job.cluster, node, &features, &flags)),
            variables: env::of_node(&job.cluster, node).into_iter().cloned().collect(),
            query: on_node(SHOW_ENVIRONMENT),
        });
    }
    Ok(builds)
}

/// Assigns the variables that `build.sh` reads, and runs it.
fn script(cluster: &Cluster, node: &Node, features: &Features, flags: &[String]) -> String {
    let mut ours = std::env::vars_os();
    let named = ours.find(|(name, _)| name.to_str().is_some_and(variables::is_source));
    let named = named.and_then(|(_, source)| source.to_str().map(path)).unwrap_or_default();
    let our_source = env!("CARGO_MANIFEST_DIR").trim_end_matches("/crates/cli");

    let mut lines = vec![format!("named_source={named}")];
    if !env::of_node(cluster, node).is_empty() {
        lines
            .push(r#"eval "$(cat)"; : "${_received:?the remote shell passed on no input}""#.into());
    }
    lines.extend([
        format!("project={}", path(cluster.dir(node))),
        format!("prefix={}", path(&cluster.prefix(node))),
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
