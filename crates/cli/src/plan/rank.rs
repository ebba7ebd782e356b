//! The script that becomes a rank on a node, under any launcher.

use super::shell::{self, join, path, prepend, quote};
use crate::cluster::{Cluster, Node, PATH_LIKE, feature_of};
use crate::variables::{self, SECRET};

/// Sets the variables of `node`, finds `program` there, and runs it.
pub(super) fn command(
    cluster: &Cluster,
    node: &Node,
    program: &str,
    args: &[String],
) -> Vec<String> {
    let prefix = cluster.prefix(node);
    let mut steps = vec![prepend("LD_LIBRARY_PATH", &path(&format!("{prefix}/lib")))];
    if feature_of(&node.kind).is_some() {
        steps.push(format!(r#"export INFINICCL_DEVICE="${{INFINICCL_DEVICE:-{}}}""#, node.kind));
    }
    steps.extend(exports(cluster, node));
    // Inside the script, the arguments are safe from `mpirun`, to which `:` starts another program.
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

/// Runs the first of `places` that is a program, or else `name` from `PATH`.
pub(super) fn run_first_of(places: &str, name: &str, args: &str, missing: &str) -> String {
    let (name, missing) = (quote(name), quote(missing));
    format!(
        "for _p in {places}; do [ -f \"$_p\" ] && [ -x \"$_p\" ] && exec \"$_p\" {args}; done; \
         command -v -- {name} >/dev/null && exec {name} {args}; \
         printf '%s\\n' {missing} >&2; exit 127"
    )
}

/// The commands that set the node's `backend_env`.
pub(super) fn exports<'a>(cluster: &'a Cluster, node: &'a Node) -> impl Iterator<Item = String> {
    cluster.env(node).filter(|(name, value)| is_for_scripts(name, value)).map(|(name, value)| {
        if PATH_LIKE.contains(&&**name) {
            prepend(name, &quote(value))
        } else {
            format!("export {name}={}", quote(value))
        }
    })
}

/// The secret travels apart, and an empty entry in a path would mean the working directory.
pub(super) fn is_for_scripts(name: &str, value: &str) -> bool {
    name != SECRET
        && !variables::is_placement(name)
        && !(PATH_LIKE.contains(&name) && value.is_empty())
}
