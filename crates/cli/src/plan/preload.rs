//! `--nccl` on the nodes of a cluster file. Each node's `icclrun` finds its own drop-in, once
//! `backend_env` has had its say on the loader's variables.

use std::env;

use super::{ClusterJob, call_back};
use crate::cluster::Node;
use crate::drop_in;

/// The hidden flag of `icclrun` for [`print_preload`].
pub(crate) const PRELOAD_FLAG: &str = "--preload-nccl";

/// The commands that make a rank on `node` load the drop-in, if the job asks for that.
pub(super) fn commands(job: &ClusterJob, node: &Node) -> Option<String> {
    let bin = job.cluster.prefix(node) + "/bin";
    let installed = format!("{bin}/icclrun");
    let candidates = Vec::from_iter([&*installed].into_iter().chain(job.icclrun.to_str()));
    let missing = format!(
        "has no icclrun that runs in {bin} or PATH, and needs one for --nccl; pass --build"
    );
    job.options.nccl.then(|| call_back::ask(&candidates, "", PRELOAD_FLAG, &missing))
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
