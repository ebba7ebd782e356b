//! Lets a rank's shell script ask its node's `icclrun` for variables, and set them.

use std::io::{self, Write};

use super::ClusterJob;
use super::shell::{export, path, quote};
use crate::cluster::Node;

/// This surrounds what [`answer`] prints. A preloaded library may print too, and that must not be
/// executed.
const MARKER: &str = "__icclrun_script__";

/// Which `icclrun` a node tries first. It then tries the other, and then the one in `PATH`.
pub(super) enum Prefer {
    /// The one at the path of this program, which has the same version if the node has it.
    Own,
    /// The one of the node's installation, which has the libraries for that node.
    Installed,
}

/// The commands that run `flag` in the first `icclrun` that works on `node`, and then its
/// [`answer`]. One may be built for another architecture, or be InfiniCCL's. `input` assigns
/// variables for it, and the error says that `purpose` needs it.
pub(super) fn ask(
    job: &ClusterJob,
    node: &Node,
    prefer: Prefer,
    (input, flag): (&str, &str),
    purpose: &str,
) -> String {
    let bin = job.cluster.prefix(node) + "/bin";
    let (own, installed) = (job.icclrun.to_str().map(path), Some(path(&format!("{bin}/icclrun"))));
    let candidates = match prefer {
        Prefer::Own => [own, installed],
        Prefer::Installed => [installed, own],
    };
    let candidates = Vec::from_iter(candidates.into_iter().flatten()).join(" ");
    let missing = quote(&format!(
        "has no icclrun that runs in {bin} or PATH, and needs one for {purpose}; pass --build"
    ));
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
