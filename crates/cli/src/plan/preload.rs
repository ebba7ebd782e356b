//! `--nccl` on the nodes of a cluster file. Each node's `icclrun` finds its own drop-in, once
//! `backend_env` has had its say on the loader's variables.

use std::env;

use super::ClusterJob;
use super::call_back::{self, Prefer};
use crate::cluster::Node;
use crate::drop_in;

/// The hidden flag of `icclrun` for [`print_preload`].
pub(crate) const PRELOAD_FLAG: &str = "--preload-nccl";

/// The commands that make a rank on `node` load the drop-in, if the job asks for that.
pub(super) fn commands(job: &ClusterJob, node: &Node) -> Option<String> {
    job.options
        .nccl
        .then(|| call_back::ask(job, node, Prefer::Installed, ("", PRELOAD_FLAG), "--nccl"))
}

/// Runs on a node, and answers with the variables that make a rank load the drop-in.
pub(crate) fn print_preload() -> u8 {
    let variables = drop_in::variables(|name| env::var_os(name)).map_err(|it| it.to_string());
    call_back::answer(variables.and_then(|variables| {
        let texts = variables.into_iter().map(|(name, value)| {
            Ok((name, value.into_string().map_err(|_| format!("{name} is not UTF-8 text"))?))
        });
        texts.collect()
    }))
}
