//! The parameters that libfabric needs to be safe on RDMA adapters. It reads them only from the
//! environment, so they are shown to it during our calls, and the program never sees them.

use std::ffi::{CStr, CString};

use iccl_core::settings::Env;

use super::library::release;
use super::verbs::Verbs;

/// `ofi_rxm`'s defaults for the depth of a connection's send queue, and for the number of peers.
const DEFAULT_SENDS: usize = 128;
const DEFAULT_UNIVERSE: usize = 1024;

/// The number of receives that all of an endpoint's connections share, of 16 KiB each.
const SHARED_RECEIVES: usize = 512;

/// The variables for libfabric of this `version`.
pub(super) fn variables(version: u32, verbs: &Verbs, env: &Env) -> Vec<&'static CStr> {
    let entry = |(name, value)| CString::new(format!("{name}={value}")).ok();
    let entries = choose(version, verbs.max_completions, verbs.copies_on_fork, env);
    entries.into_iter().filter_map(entry).map(|it| &*Box::leak(it.into_boxed_c_str())).collect()
}

fn choose(
    version: u32,
    max_completions: Option<usize>,
    copies_on_fork: bool,
    env: &Env,
) -> Vec<(&'static str, String)> {
    // libfabric reads these once, for all its users in the process, so the program's values win.
    let mut chosen = Vec::new();
    if !copies_on_fork {
        // Without this, `efa` aborts the process when it forks.
        chosen.push(("FI_EFA_FORK_SAFE", "1".into()));
    }
    if let Some(max_completions) = max_completions {
        let number = |name| env.get(name).and_then(|it| it.parse::<usize>().ok());
        let receives = number("FI_OFI_RXM_MSG_RX_SIZE").unwrap_or(SHARED_RECEIVES);
        let sends = number("FI_OFI_RXM_MSG_TX_SIZE").unwrap_or(DEFAULT_SENDS).max(1);
        chosen.push(("FI_OFI_RXM_MSG_RX_SIZE", receives.to_string()));
        // `ofi_rxm` asks for room for every peer's sends, though we post far fewer in all.
        let universe = max_completions.saturating_sub(receives) / sends;
        if universe < DEFAULT_UNIVERSE {
            chosen.push(("FI_UNIVERSE_SIZE", universe.max(1).to_string()));
        }
        // The cache hooks `munmap`, where a forked child can wait for a lock that nobody holds.
        if version < release(1, 20) {
            chosen.push(("FI_MR_CACHE_MONITOR", "disabled".into()));
        }
    }
    chosen.retain(|(name, _)| env.get(name).is_none());

    // These it reads for each endpoint. When a connection closes, `ofi_rxm` frees it and only then
    // handles its last completions, which crashes if it has a receive queue of its own or half of a
    // segmented message. `tests/tests/verbs/close_crash.c` shows that.
    if max_completions.is_some() {
        chosen.extend([("FI_OFI_RXM_USE_SRX", "1".into()), ("FI_OFI_RXM_SAR_LIMIT", "0".into())]);
    }
    chosen
}
