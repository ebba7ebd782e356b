//! Runs `icclrun` with ranks that are shell scripts, and watches the processes.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

pub(crate) const ICCLRUN: &str = env!("CARGO_BIN_EXE_icclrun");

/// `icclrun OPTIONS sh -c SCRIPT`.
pub(crate) fn icclrun(options: &str, script: &str) -> Command {
    let mut command = Command::new(ICCLRUN);
    command.args(options.split_whitespace()).args(["sh", "-c", script]).stdin(Stdio::null());
    command.env_remove("INFINICCL_SECRET").env_remove("INFINICCL_LOG");
    command
}

/// Writes a shell script that can be run.
pub(crate) fn write_script(path: &Path, body: &str) {
    fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// How a job ended.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    /// The sorted lines of a job that succeeded.
    #[track_caller]
    pub(crate) fn lines(&self) -> Vec<&str> {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }

    #[track_caller]
    pub(crate) fn assert_failed(&self, status: i32, phrases: &[&str]) {
        assert_eq!(self.status, Some(status), "{self:?}");
        assert!(phrases.iter().all(|phrase| self.stderr.contains(phrase)), "{self:?}");
    }
}

pub(crate) fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

pub(crate) struct Running {
    pub(crate) child: Child,
    pub(crate) stdout: Option<BufReader<ChildStdout>>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { stdout: child.stdout.take().map(BufReader::new), child }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub(crate) fn line(&mut self) -> String {
        self.stdout.as_mut().unwrap().lines().next().unwrap().unwrap()
    }

    /// The process ids on the next `lines` lines, in the order of the sorted lines.
    pub(crate) fn pids(&mut self, lines: usize) -> Vec<Pid> {
        let mut lines: Vec<_> = (0..lines).map(|_| self.line()).collect();
        lines.sort();
        let words = lines.iter().flat_map(|line| line.split_whitespace());
        words.filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect()
    }

    pub(crate) fn finish(mut self) -> Outcome {
        fn drain(pipe: Option<impl Read + Send + 'static>) -> thread::JoinHandle<String> {
            thread::spawn(|| {
                pipe.map(std::io::read_to_string).transpose().unwrap().unwrap_or_default()
            })
        }
        let (stdout, stderr) = (drain(self.stdout.take()), drain(self.child.stderr.take()));
        eventually("icclrun ends", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap().code();
        Outcome { status, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A line of `/proc/PID/status`, unless the process is gone.
pub(crate) fn status_of(pid: Pid, key: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().into()))
}

pub(crate) fn parent_of(pid: Pid) -> Pid {
    Pid::from_raw(status_of(pid, "PPid").unwrap().parse().unwrap()).unwrap()
}

pub(crate) fn is_dead(pid: Pid) -> bool {
    status_of(pid, "State").is_none_or(|state| state.starts_with(['Z', 'X']))
}
