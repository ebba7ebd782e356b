//! A network, UTS and mount namespace that is destroyed with its owner.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use rustix::process::{Pid, Signal, kill_process};

use crate::command::{TimedReader, output_of};

/// The namespace is anonymous, so it cannot clash with another or be left behind. A holder process
/// keeps it alive until the pipe from this process closes.
#[derive(Debug)]
pub(crate) struct Namespace {
    holder: Child,
}

impl Namespace {
    pub(crate) fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--uts", "--mount", "sh", "-c", "echo && read -r _"]);
        unshare.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut holder = unshare.spawn().expect("util-linux is installed");
        let mut output =
            BufReader::new(TimedReader::new(holder.stdout.take().expect("it is piped")));
        // Until the holder prints a line, entering its namespaces would enter the machine's own.
        let is_inside = output.read_line(&mut String::new()).is_ok_and(|read| read > 0);
        assert!(is_inside, "making namespaces needs root: {:?}", holder.kill().and(holder.wait()));
        Self { holder }
    }

    pub(super) fn holder(&self) -> u32 {
        self.holder.id()
    }

    pub(super) fn prefix(&self) -> Vec<OsString> {
        let mut directory = OsString::from("--wdns=");
        directory.push(env::current_dir().expect("the working directory exists"));
        let target = format!("--target={}", self.holder());
        let words = ["nsenter", &target, "--net", "--uts", "--mount"].map(OsString::from);
        words.into_iter().chain([directory]).collect()
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let prefix = self.prefix();
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).arg(program);
        command
    }

    #[track_caller]
    pub(crate) fn shell(&self, script: &str, arguments: &[&OsStr]) -> String {
        let mut shell = self.command("sh");
        let ended = output_of(shell.args(["-euc", script, "sh"]).args(arguments));
        assert!(ended.status.success(), "{script}\n{}", String::from_utf8_lossy(&ended.stderr));
        String::from_utf8_lossy(&ended.stdout).into_owned()
    }

    /// Returns the processes in the namespace, except the holder. Only we can have started them.
    fn processes(&self) -> Vec<Pid> {
        let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let Some(ours) = network(self.holder()) else { return Vec::new() };
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| pid != self.holder() && network(pid).as_ref() == Some(&ours))
            .filter_map(|pid| Pid::from_raw(pid as i32))
            .collect()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Daemons leave their process group, but not their namespace.
        while let processes @ [_, ..] = &self.processes()[..] {
            for &pid in processes {
                _ = kill_process(pid, Signal::KILL);
            }
        }
        _ = self.holder.kill();
        _ = self.holder.wait();
    }
}
