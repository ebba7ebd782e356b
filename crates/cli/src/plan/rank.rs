//! The shell script that starts a rank on a node, under any launcher.

use iccl_core::settings::Env;

use super::shell::{self, join, path, prepend, quote};
use super::{ClusterJob, preload};
use crate::cluster::env::Variable;
use crate::cluster::{Cluster, Node, feature_of};

/// Runs the commands in `prologue`, then finds `program` on `node`, and runs it.
pub(super) fn command(
    job: &ClusterJob,
    node: &Node,
    prologue: Vec<String>,
    program: &str,
    args: &[String],
) -> Vec<String> {
    let cluster = &job.cluster;
    let prefix = cluster.prefix(node);
    let mut steps = vec![prepend("LD_LIBRARY_PATH", &path(&format!("{prefix}/lib")))];
    if feature_of(&node.kind).is_some() {
        steps.push(format!(r#"export INFINICCL_DEVICE="${{INFINICCL_DEVICE:-{}}}""#, node.kind));
    }
    steps.extend(prologue);
    steps.extend(preload::commands(job, node));
    // The arguments go inside the script, since `mpirun` would take a `:` among them for the start
    // of another program.
    steps.push(format!("set -- {}", join(args)));
    if let Some(wrapper) = &cluster.launcher_script {
        let wrapper = if wrapper.contains('/') { path(wrapper) } else { quote(wrapper) };
        steps.push(format!(r#"exec {wrapper} {} "$@""#, quote(program)));
    } else if ["/", "./", "../", "~/"].iter().any(|start| program.starts_with(start)) {
        steps.push(format!(r#"exec {} "$@""#, path(program)));
    } else {
        let build = format!("{}/build/{}", cluster.dir(node), node.kind);
        // InfiniCCL sorts its examples by backend. Ours run on any.
        let example = program.strip_prefix("mpi/").unwrap_or(program);
        let places = [
            format!("{build}/{program}"),
            format!("{build}/examples/{program}"),
            format!("{build}/release/{example}"),
            format!("{build}/release/examples/{example}"),
            format!("{prefix}/bin/{program}"),
        ];
        let places = places.map(|place| path(&place)).join(" ");
        let missing = format!(
            "icclrun: node {}: {program} is not in {build}, {prefix}/bin or PATH; \
             give its path, or pass --build",
            node.ip
        );
        steps.push(run_first_of(&places, program, r#""$@""#, &missing));
    }
    shell::sh(steps.join("; "))
}

/// The variables that [`command`] sets and that can decide a rank's device. The agent needs them to
/// pin the rank.
pub(super) fn variables(cluster: &Cluster, node: &Node) -> Vec<Variable> {
    let is_chosen = Env::process().get("INFINICCL_DEVICE").is_some();
    let kind = feature_of(&node.kind).filter(|_| !is_chosen).map(|_| node.kind.clone());
    let device = kind.map(|kind| ("INFINICCL_DEVICE".into(), kind));
    device.into_iter().chain(cluster.env(node).into_iter().cloned()).collect()
}

/// Runs the first of `places` that is a program, or else `name` from `PATH`.
pub(super) fn run_first_of(places: &str, name: &str, args: &str, missing: &str) -> String {
    let name = quote(name);
    let missing = quote(missing);
    format!(
        "for _p in {places}; do [ -f \"$_p\" ] && [ -x \"$_p\" ] && exec \"$_p\" {args}; done; \
         command -v -- {name} >/dev/null && exec {name} {args}; \
         printf '%s\\n' {missing} >&2; exit 127"
    )
}
