//! What `/proc` says about the processes that descend from this one.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{self, Pid, Signal};

const SHELLS: [&str; 10] =
    ["sh", "ash", "bash", "busybox", "csh", "dash", "ksh", "mksh", "tcsh", "zsh"];

pub(super) struct Process {
    pub(super) pid: Pid,
    pub(super) parent: Pid,
    pub(super) group: Pid,
    /// Tells it from a later process with the same id.
    pub(super) start_time: u64,
    ignored: u64,
    caught: u64,
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        // The line is "pid (name) state parent ...", and the name may hold any byte.
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields = Vec::from_iter(fields.split_whitespace());
        // By the numbers of proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let id = |number| Pid::from_raw(field(number)?.try_into().ok()?);
        Some(Self {
            pid,
            parent: id(4)?,
            group: id(5)?,
            start_time: field(22)?,
            ignored: field(33)?,
            caught: field(34)?,
        })
    }

    pub(super) fn ignores(&self, signal: Signal) -> bool {
        self.ignored >> (signal.as_raw() - 1) & 1 == 1
    }

    pub(super) fn catches(&self, signal: Signal) -> bool {
        self.caught >> (signal.as_raw() - 1) & 1 == 1
    }

    pub(super) fn is_shell(&self) -> bool {
        link(self.pid, "exe").is_some_and(|path| SHELLS.iter().any(|name| path.ends_with(name)))
    }

    pub(super) fn only_runs_commands(&self) -> bool {
        self.is_shell() || link(self.pid, "exe").is_some_and(|path| path.ends_with("make"))
    }

    /// Whether its input is a pipe that its parent does not read, as in a later stage of a pipeline.
    pub(super) fn reads_own_pipe(&self) -> bool {
        let input = link(self.pid, "fd/0");
        input.as_ref().is_some_and(|path| path.to_string_lossy().starts_with("pipe:"))
            && input != link(self.parent, "fd/0")
    }
}

fn link(pid: Pid, name: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/{name}")).ok()
}

/// Every descendant, each after its parent. `None` if there is no `/proc` of this PID namespace.
pub(super) fn descendants() -> Option<Vec<Process>> {
    let own = process::getpid();
    if fs::read_link("/proc/self").ok()? != Path::new(&own.to_string()) {
        return None;
    }
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some(process) = pid.and_then(Process::read) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let (mut all, mut parents) = (Vec::new(), vec![own]);
    while let Some(parent) = parents.pop() {
        let found = children.remove(&parent).unwrap_or_default();
        parents.extend(found.iter().map(|process| process.pid));
        all.extend(found);
    }
    Some(all)
}
