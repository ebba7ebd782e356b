//! Lets a language's runtime look up from a long wait, as Python must to notice Ctrl-C.

use std::sync::OnceLock;

static HOOK: OnceLock<fn()> = OnceLock::new();

/// Makes every thread that waits in a call run `hook` between its naps. The hook may abort the
/// communicator. Only the process's first hook counts.
pub fn set_hook(hook: fn()) {
    _ = HOOK.set(hook);
}

/// Runs the hook. The caller holds no lock that an abort needs.
pub fn look_up() {
    HOOK.get().inspect(|hook| hook());
}
