//! The environment variables that a launcher gives to ranks.

use std::env;
use std::ffi::OsString;

use iccl_bootstrap::broker::{AGENT, RESTART_COUNT};
use iccl_core::Result;

/// The user's shared secret, with which ranks authenticate each other. It is never put on a command
/// line.
pub(crate) const SECRET: &str = "INFINICCL_SECRET";

/// Where rank 0 listens, in a job on several hosts.
pub(crate) const JOB_ADDRESS: &str = "INFINICCL_JOB_ADDRESS";

/// The descriptor of rank 0's listener.
pub(crate) const RENDEZVOUS_FD: &str = "INFINICCL_RENDEZVOUS_FD";

/// Where PyTorch's rank 0 serves its store.
pub(crate) const STORE_VARIABLES: [&str; 2] = ["MASTER_ADDR", "MASTER_PORT"];

const JOB: &str = "INFINICCL_JOB";

/// The secret that is generated for one job. It is separate from the user's, which also applies
/// between jobs.
pub(crate) const JOB_SECRET: &str = "INFINICCL_JOB_SECRET";

/// The variables that give a rank its number. Each is set with and without the prefix `INFINICCL_`.
pub(crate) const RANK_VARIABLES: [&str; 4] =
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];

/// Whether `name` identifies a process's job, or its rank in that job.
pub(crate) fn is_placement(name: &str) -> bool {
    [JOB, JOB_SECRET, JOB_ADDRESS, RENDEZVOUS_FD, AGENT, RESTART_COUNT].contains(&name)
        || RANK_VARIABLES.contains(&name.strip_prefix("INFINICCL_").unwrap_or(name))
}

/// Whether `name` is the variable in which InfiniCCL's users give the library's source directory.
pub(crate) fn names_source_directory(name: &str) -> bool {
    name.eq_ignore_ascii_case("INFINICCL_ROOT")
}

/// This process's `INFINICCL_*` settings, which ranks on other hosts need too. With `nccl`, they
/// also need NCCL's, except the one that identifies this host.
pub(crate) fn settings(nccl: bool) -> Vec<(String, OsString)> {
    let all = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let is_ours = |name: &str| name.starts_with("INFINICCL_") && !is_placement(name);
    let is_nccls = |name: &str| nccl && name.starts_with("NCCL_") && name != "NCCL_HOSTID";
    let mut settings = Vec::from_iter(all.filter(|(name, _)| is_ours(name) || is_nccls(name)));
    settings.sort();
    settings
}

/// The variables that identify and authenticate a new job's ranks: a fresh name, a fresh secret,
/// and the cluster file's `secret`.
pub(crate) fn credentials(secret: Option<String>) -> Result<Vec<(OsString, OsString)>> {
    let fresh = [(JOB, random_token()?), (JOB_SECRET, random_token()?)];
    let all = fresh.into_iter().chain(secret.map(|secret| (SECRET, secret)));
    Ok(all.map(|(name, value)| (name.into(), value.into())).collect())
}

pub(crate) fn random_token() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(iccl_os::random()?)))
}
