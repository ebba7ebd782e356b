//! The launcher `ssh`, which starts one of our agents on every node.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use iccl_core::Result;

use super::env::{self, EnvScripts};
use super::remote::{NodeLocation, RemoteShell};
use super::shell::{self, path};
use super::spares::Spares;
use super::{ClusterJob, Start, rank};
use crate::protocol::Placement;
use crate::supervisor::{NodeInfo, RankBlock};
use crate::variables;

pub(super) fn plan(
    job: &ClusterJob,
    locations: &[NodeLocation<'_>],
    remote: &RemoteShell,
    program: &str,
    args: &[String],
) -> Result<Start> {
    let cluster = &job.cluster;
    let settings = variables::settings(job.options.nccl);
    let settings = settings.into_iter().map(|(name, value)| (name.into(), value));
    let env: Vec<_> = settings.chain(variables::credentials(env::secret(cluster)?)?).collect();
    let mut on_host = HashMap::<_, usize>::new();
    for location in locations {
        *on_host.entry(&location.address).or_default() += location.node.slots;
    }

    let os = |words: Vec<String>| words.into_iter().map(OsString::from).collect::<Vec<_>>();
    let spares = Spares::locate(&job.spares, locations)?;
    let size = cluster.size();
    let mut next = 0;
    let mut next_local = HashMap::<_, usize>::new();
    let mut blocks = Vec::new();
    for &NodeLocation { node, local, ref address } in locations {
        let first_local = next_local.entry(address).or_default();
        let ranks = next..next + node.slots;
        let local_size = on_host[address];
        let placement = Placement { ranks, size, first_local: *first_local, local_size };
        next += node.slots;
        *first_local += node.slots;
        let spares = spares.sites(|spare| {
            let user = spare.user.as_deref().unwrap_or(cluster.user(node));
            let agent = agent(&job.icclrun, &cluster.prefix(node), &spare.name);
            remote.run_as(Some(user), &spare.name, &agent)
        });
        let agent =
            || os(remote.run(cluster, node, &agent(&job.icclrun, &cluster.prefix(node), &node.ip)));
        let scripts = EnvScripts::new(job, [node]);
        let command = os(rank::command(job, node, scripts.load(0), program, args));
        let scripts =
            scripts.variables.into_iter().map(|(name, script)| (name.into(), script.into()));
        let backend_env = rank::variables(cluster, node);
        blocks.push(RankBlock {
            node: Some(NodeInfo {
                name: node.ip.clone(),
                agent: (!local).then(agent),
                backend_env,
            }),
            placement,
            command,
            env: env.iter().cloned().chain(scripts).collect(),
            spares,
        });
    }
    let root =
        locations.first().filter(|_| on_host.len() > 1).map(|NodeLocation { address, .. }| {
            if address.contains(':') { format!("[{address}]") } else { address.clone() }
        });
    Ok(Start::Agents { blocks, root })
}

/// The command that runs the node's `icclrun` as an agent: the one that `--build` installs, or else
/// one at the same path as ours or in `PATH`.
fn agent(ours: &Path, prefix: &str, name: &str) -> Vec<String> {
    let ours = ours.to_str().map(path).unwrap_or_default();
    let places = format!("{} {ours}", path(&format!("{prefix}/bin/icclrun")));
    let missing =
        format!("icclrun: node {name} has no icclrun in {prefix}/bin or PATH; pass --build");
    let run = rank::run_first_of(&places, "icclrun", "--agent", &missing);
    shell::sh(format!("{}; {run}", shell::enter_our_directory()))
}
