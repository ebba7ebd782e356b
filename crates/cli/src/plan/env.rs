//! Passes `backend_env` to the ranks, without putting any of its values on a command line.
//!
//! A node's variables are passed as a script in one environment variable, which the rank's shell
//! runs. In that script every value is quoted text. Where a value uses the node's own variables,
//! the script calls the node's `icclrun`, which expands them and prints the quoted results.

use std::collections::HashMap;
use std::env;

use iccl_core::{ErrorDetail, Result};

use super::ClusterJob;
use super::call_back::{self, Prefer};
use super::shell::{export, prepend, quote};
use crate::cluster::env::{Environment, PATH_LIKE, Variable, literal};
use crate::cluster::{Cluster, Node};
use crate::variables::SECRET;

/// The hidden flag of `icclrun` for [`expand`].
pub(crate) const EXPAND_FLAG: &str = "--expand-backend-env";

/// With a number appended, this variable holds a script. Without one, it holds the input of
/// [`expand`].
const SCRIPT_VARIABLE: &str = "INFINICCL_ENV";

/// The variables of `node`, except the secret, which is passed separately.
pub(super) fn of_node<'a>(cluster: &'a Cluster, node: &'a Node) -> Vec<&'a Variable> {
    cluster.env(node).into_iter().filter(|(name, _)| name != SECRET).collect()
}

/// The scripts for some nodes. Nodes that have the same variables share one.
pub(super) struct EnvScripts {
    /// Names and scripts, for the launcher's environment.
    pub(super) variables: Vec<(String, String)>,
    /// Each node's index in `variables`, if it has any variables to set.
    indices: Vec<Option<usize>>,
}

impl EnvScripts {
    pub(super) fn new<'a>(job: &ClusterJob, nodes: impl IntoIterator<Item = &'a Node>) -> Self {
        let mut variables = Vec::new();
        let mut known = HashMap::new();
        let script_index = |node| {
            let script = Some(script(job, node)).filter(|script| !script.is_empty())?;
            Some(*known.entry(script).or_insert_with_key(|script| {
                variables.push((format!("{SCRIPT_VARIABLE}_{}", variables.len()), script.clone()));
                variables.len() - 1
            }))
        };
        let indices = nodes.into_iter().map(script_index).collect();
        Self { variables, indices }
    }

    /// The variable that the node at `index` needs.
    pub(super) fn name(&self, index: usize) -> Option<&str> {
        self.indices[index].map(|script_index| self.variables[script_index].0.as_str())
    }

    /// The commands that run the script of the node at `index`. They then remove all scripts, which
    /// a launcher may have passed to every node.
    pub(super) fn load(&self, index: usize) -> Vec<String> {
        let run = |name| format!(r#"eval "${{{name}:?the launcher did not pass it on}}""#);
        let count = self.variables.len();
        let remove = format!(
            "_i={count}; while [ $_i -gt 0 ]; do _i=$((_i - 1)); unset {SCRIPT_VARIABLE}_$_i; done"
        );
        self.name(index).map(run).into_iter().chain((count > 0).then_some(remove)).collect()
    }
}

fn script(job: &ClusterJob, node: &Node) -> String {
    let variables = of_node(&job.cluster, node);
    let mut steps = Vec::new();
    // Plain values need no `icclrun` on the node, and may be what that needs in order to start.
    let plain = Vec::from_iter(variables.iter().map_while(|it| Some((&it.0, literal(it)?))));
    for (name, text) in &plain {
        if !PATH_LIKE.contains(&name.as_str()) {
            steps.push(export(name, text));
        } else if !text.is_empty() {
            steps.push(prepend(name, &quote(text)));
        }
    }
    if let rest @ [_, ..] = &variables[plain.len()..] {
        steps.push(call_expand(job, node, rest));
    }
    steps.join("; ")
}

/// The commands that run [`expand`] on `node`.
fn call_expand(job: &ClusterJob, node: &Node, variables: &[&Variable]) -> String {
    let input = format!("{SCRIPT_VARIABLE}={}", quote(&serde_json::json!(variables).to_string()));
    call_back::ask(job, node, Prefer::Own, (&input, EXPAND_FLAG), "the `$` in `backend_env`")
}

/// Runs on a node, and answers with the values of the variables in [`SCRIPT_VARIABLE`].
pub(crate) fn expand() -> u8 {
    let input = env::var(SCRIPT_VARIABLE).ok().and_then(|text| serde_json::from_str(&text).ok());
    let Some::<Vec<Variable>>(variables) = input else { return 1 };
    let mut environment = Environment::of_this_process();
    let values = variables.iter().filter_map(|variable| {
        let value = environment.set(variable).transpose()?;
        Some(value.map(|value| (&*variable.0, value)).map_err(|problem| problem.to_string()))
    });
    call_back::answer(values.collect())
}

/// The file's top-level variables, expanded on this host. A variable is left out if it uses a name
/// that only nodes or ranks have.
pub(super) fn expand_locally(cluster: &Cluster) -> impl Iterator<Item = (&Variable, String)> {
    let mut environment = Environment::of_this_process();
    let all = cluster.backend_env.iter();
    all.filter_map(move |variable| Some((variable, environment.set(variable).ok()??)))
}

/// The file's secret. All nodes must agree on it, so it is expanded on this host.
pub(super) fn secret(cluster: &Cluster) -> Result<Option<String>> {
    let mut environment = Environment::of_this_process();
    let mut values = cluster.backend_env.iter().map(|it| (&it.0, environment.set(it)));
    let secret = values.find(|(name, _)| *name == SECRET).map_or(Ok(None), |(_, value)| value);
    let secret = secret.map_err(|problem| ErrorDetail::Usage(format!("this host: {problem}")))?;
    Ok(secret.filter(|secret| !secret.trim().is_empty()))
}
