//! Everything that descends from this process, including what has left its group or session.

use std::collections::HashMap;
use std::ffi::CStr;
use std::time::Duration;
use std::{fs, io, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};

/// Makes this process the parent of any descendant that loses its own. It also takes `name`, so
/// that killing every `icclrun` by name leaves it to clear up.
pub(super) fn adopt_orphans(name: &CStr) -> io::Result<()> {
    rustix::thread::set_name(name)?;
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Collects the children that have died, with their raw statuses, and says whether any are left.
pub(super) fn reap() -> (Vec<(Pid, i32)>, bool) {
    let mut dead = Vec::new();
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => dead.push((pid, status.as_raw())),
            rest => return (dead, rest.is_ok()),
        }
    }
}

/// Signals every descendant, and says whether any could be reached.
pub(super) fn signal_all(signal: Signal) -> bool {
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some((pid, parent)) = pid.and_then(|pid| Some((pid, parent_of(pid)?))) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut reached = false;
    let mut family = children.remove(&process::getpid()).unwrap_or_default();
    while let Some(pid) = family.pop() {
        reached |= process::kill_process(pid, signal).is_ok();
        family.extend(children.remove(&pid).unwrap_or_default());
    }
    reached
}

/// Kills descendants until none is left, or only some that belong to another user.
pub(super) fn kill_all() {
    // One that forks while we look can escape a pass, so a single miss proves nothing.
    let mut misses = 0;
    while reap().1 && misses < 3 {
        misses = if signal_all(Signal::KILL) { 0 } else { misses + 1 };
        thread::sleep(Duration::from_millis(5));
    }
}

fn parent_of(pid: Pid) -> Option<Pid> {
    // The line is "pid (name) state parent ...", and the name may hold any byte.
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    Pid::from_raw(fields.split_whitespace().nth(1)?.parse().ok()?)
}
