//! Lets a rank's shell script ask its node's `icclrun` for variables, and set them.

use std::io::{self, Write};

use super::shell::{export, path, quote};

/// This surrounds what [`answer`] prints. A preloaded library may print too, and that must not be
/// executed.
const MARKER: &str = "__icclrun_script__";

/// The commands that run `flag` in the first `icclrun` that works, and then its [`answer`]. That is
/// one of `candidates` or the one in `PATH`. A candidate may be built for another architecture, or
/// be InfiniCCL's. `input` assigns variables for it, and `missing` follows the node's name in the
/// error.
pub(super) fn ask(candidates: &[&str], input: &str, flag: &str, missing: &str) -> String {
    let candidates = Vec::from_iter(candidates.iter().map(|it| path(it))).join(" ");
    let missing = quote(missing);
    format!(
        "for _p in {candidates} icclrun ''; do \
         [ -n \"$_p\" ] || {{ printf 'icclrun: node %s %s\\n' \"$(uname -n)\" {missing} >&2; exit 127; }}; \
         _e=$({input} \"$_p\" {flag} 2>/dev/null </dev/null) && break; \
         done; _e=${{_e#*{MARKER}}}; eval \"${{_e%{MARKER}*}}\""
    )
}

/// Runs on a node. Prints the commands that set `variables`, or commands that print the error and
/// exit. Returns the exit status, which is 0 in both cases.
pub(super) fn answer(variables: Result<Vec<(&str, String)>, String>) -> u8 {
    let script: String = match variables {
        Ok(variables) => variables.iter().map(|(name, value)| export(name, value) + "\n").collect(),
        Err(problem) => {
            let system = rustix::system::uname();
            let node = system.nodename().to_string_lossy();
            let message = quote(&format!("icclrun: node {node}: {problem}"));
            format!("printf '%s\\n' {message} >&2; exit 1\n")
        }
    };
    write!(io::stdout(), "{MARKER}{script}{MARKER}").is_err().into()
}
