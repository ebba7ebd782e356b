//! The names of all `INFINICCL_*` variables, which are used to detect misspelt ones.

use std::env;
use std::ffi::OsString;

const PREFIX: &str = "INFINICCL_";

/// What follows the prefix in each variable that the library or its programs read or set.
const KNOWN: &[&str] = &[
    "AGENT",
    "ALGORITHMS",
    "BACKEND",
    "CPU_THREADS",
    "DEVICE",
    "DEVICE_PATH",
    "EXPERT_TRANSFERS",
    "FIRST_CALL",
    // InfiniCCL's users set this and `ROOT` for their builds.
    "INSTALL",
    "JOB",
    "JOB_ADDRESS",
    "JOB_SECRET",
    "KEEPALIVE_TIMEOUT",
    "KERNEL_COPY",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "LOG",
    "NETWORK_PATH",
    "OFI_STX_MAX",
    "OFI_TX_MUX_ENDPOINTS",
    "POINTERS",
    "PORT_RANGE",
    "RANK",
    "REAL_NCCL",
    "REMOTE_SHELL",
    "RENDEZVOUS",
    "RENDEZVOUS_FD",
    "REPLACE_BACKENDS",
    "REPRODUCIBLE",
    "RESTART_COUNT",
    "ROOT",
    "SECRET",
    "SIMD",
    "SOCKET_IFNAME",
    "STAGING_THREADS",
    "STALL_WARNING",
    "STREAM_BYTES",
    "STREAM_WAITS",
    "TIMEOUT",
    "TRACE",
    "TRACE_LIMIT",
    "TRANSPORT",
    "WORLD_SIZE",
];

/// The names of this process's `INFINICCL_*` variables that nothing reads, in order. An empty
/// variable counts as unset.
pub fn unknown_variables() -> Vec<String> {
    unknown_among(env::vars_os())
}

/// The known variable that `name` looks like, if there is one.
pub fn similar_variable(name: &str) -> Option<String> {
    let rest = name.strip_prefix(PREFIX)?.to_uppercase();
    let scored = KNOWN.iter().map(|known| (strsim::jaro_winkler(&rest, known), known));
    let (score, known) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= 0.83).then(|| format!("{PREFIX}{known}"))
}

fn unknown_among(variables: impl Iterator<Item = (OsString, OsString)>) -> Vec<String> {
    let set = variables.filter(|(_, value)| !value.to_string_lossy().trim().is_empty());
    let mut names = Vec::from_iter(set.map(|(name, _)| name.to_string_lossy().into_owned()));
    names.retain(|name| name.strip_prefix(PREFIX).is_some_and(|rest| !KNOWN.contains(&rest)));
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_is_matched_and_another_word_is_not() {
        for (typed, meant) in [
            ("TIMOUT", Some("TIMEOUT")),
            ("timeout", Some("TIMEOUT")),
            ("TIMEOUT_SEC", Some("TIMEOUT")),
            ("SOCKET_IF_NAME", Some("SOCKET_IFNAME")),
            ("LOG_LEVEL", Some("LOG")),
            ("DEBUG", None),
            ("CHECK", None),
            ("", None),
        ] {
            let meant = meant.map(|rest| format!("{PREFIX}{rest}"));
            assert_eq!(similar_variable(&format!("{PREFIX}{typed}")), meant, "{typed}");
        }
    }

    #[test]
    fn only_set_variables_with_our_prefix_can_be_unknown() {
        let variables = [
            ("INFINICCL_TIMOUT", "5"),
            ("INFINICCL_TIMEOUT", "5"),
            ("INFINICCL_INSTALL", "/opt"),
            ("INFINICCL_DEBUG", "INFO"),
            ("INFINICCL_CHECK", " "),
            ("InfiniCCL_DIR", "/opt"),
        ];
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        assert_eq!(unknown_among(variables), ["INFINICCL_DEBUG", "INFINICCL_TIMOUT"]);
    }
}
