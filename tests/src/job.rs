//! Runs ranks as real processes, without a launcher.

use std::ffi::{OsStr, OsString};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use tempfile::NamedTempFile;

use crate::command::{POLL_EVERY, default_limit, spawn_group};
use crate::{Ending, Outcome};

/// Copies of a program that will run as the ranks of one world.
#[derive(Clone, Debug)]
pub struct Job {
    size: usize,
    name: String,
    command: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    limit: Duration,
}

impl Job {
    /// `size` copies of `command`, which is a program and its arguments.
    pub fn new(size: usize, command: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self {
            size,
            name: format!("test-{}-{:016x}", std::process::id(), fastrand::u64(..)),
            command: command.into_iter().map(Into::into).collect(),
            variables: Vec::new(),
            limit: default_limit(),
        }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Sets a variable on every rank. `INFINICCL_LOG` is the only `INFINICCL_*` variable that is
    /// inherited.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// How long the job may take before it is killed and the test fails.
    #[must_use]
    pub fn limit(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Starts the ranks and waits for them.
    #[track_caller]
    pub fn run(&self) -> Outcome {
        self.start().wait()
    }

    /// Starts the ranks.
    pub fn start(&self) -> Running {
        self.start_with(|_, program| Command::new(program))
    }

    /// Starts each rank with the command that `prepare` builds from its number and the program.
    /// Variables that `prepare` sets or removes override the job's.
    pub fn start_with(&self, prepare: impl Fn(usize, &OsStr) -> Command) -> Running {
        let commands = (0..self.size).map(|rank| {
            let mut command = prepare(rank, &self.command[0]);
            command.args(&self.command[1..]);
            let place = [
                ("INFINICCL_RANK", rank.to_string()),
                ("INFINICCL_WORLD_SIZE", self.size.to_string()),
                ("INFINICCL_JOB", self.name.clone()),
            ];
            let place = place.map(|(name, value)| (name.into(), value.into()));
            for (name, value) in self.variables.iter().rev().chain(&place) {
                if !sets(&command, name) {
                    command.env(name, value);
                }
            }
            command
        });
        Running::start(commands, self.limit)
    }
}

/// `command` as `rank` of a job with rank `r` on host `placement[r]`, as torchrun would start it.
pub(crate) fn with_torchrun_variables(
    mut command: Command,
    placement: &[usize],
    rank: usize,
    (master, port): (&str, u16),
) -> Command {
    let count = |ranks: &[usize]| ranks.iter().filter(|&&host| host == placement[rank]).count();
    for (name, value) in [
        ("RANK", rank),
        ("WORLD_SIZE", placement.len()),
        ("LOCAL_RANK", count(&placement[..rank])),
        ("LOCAL_WORLD_SIZE", count(placement)),
        ("MASTER_PORT", port.into()),
    ] {
        command.env(name, value.to_string());
    }
    command.env("MASTER_ADDR", master);
    command.env_remove("INFINICCL_RANK").env_remove("INFINICCL_WORLD_SIZE");
    command
}

fn sets(command: &Command, name: &OsStr) -> bool {
    command.get_envs().any(|(set, _)| set == name)
}

/// Processes that have been started. Dropping this kills them, and all that they have started.
#[derive(Debug)]
pub struct Running {
    ranks: Vec<Process>,
    deadline: Instant,
}

impl Running {
    /// Starts any `commands`, such as one launcher or ranks with variables of their own.
    pub fn start(commands: impl IntoIterator<Item = Command>, limit: Duration) -> Self {
        let ranks = commands.into_iter().map(Process::start).collect();
        Self { ranks, deadline: Instant::now() + limit }
    }

    /// The process id of `rank`.
    pub fn pid(&self, rank: usize) -> Pid {
        self.ranks[rank].pid()
    }

    /// Sends `signal` to `rank`.
    pub fn signal(&self, rank: usize, signal: Signal) {
        process::kill_process(self.pid(rank), signal).expect("the rank has not been reaped");
    }

    /// What the ranks have printed so far, one after the other.
    pub fn output(&self) -> String {
        self.ranks.iter().map(Process::output).collect()
    }

    /// Waits until `rank` has printed `text`, and returns its output so far.
    #[track_caller]
    pub fn wait_for_output(&mut self, rank: usize, text: &str) -> String {
        let awaited = format!("rank {rank} to print {text:?}");
        self.wait_until(&awaited, |ranks| {
            ranks[rank].has_ended() || ranks[rank].output().contains(text)
        });
        let output = self.ranks[rank].output();
        assert!(output.contains(text), "waited in vain for {awaited}\n{}", self.end());
        output
    }

    /// Waits until `rank` has ended.
    #[track_caller]
    pub fn wait_for_end(&mut self, rank: usize) {
        self.wait_until(&format!("rank {rank} to end"), |ranks| ranks[rank].has_ended());
    }

    /// Waits until `rank` is stopped, as by SIGSTOP.
    #[track_caller]
    pub fn wait_for_stop(&mut self, rank: usize) {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.wait_until(&format!("rank {rank} to stop"), |ranks| {
            process::waitid(WaitId::Pid(ranks[rank].pid()), options).is_ok_and(|it| it.is_some())
        });
    }

    /// Waits until every rank has ended.
    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        self.wait_until("the job to end", |ranks| ranks.iter().all(Process::has_ended));
        self.end()
    }

    #[track_caller]
    fn wait_until(&mut self, awaited: &str, is_over: impl Fn(&[Process]) -> bool) {
        while !is_over(&self.ranks) {
            assert!(
                Instant::now() < self.deadline,
                "no time is left for {awaited}\n{}",
                self.end()
            );
            thread::sleep(POLL_EVERY);
        }
    }

    fn end(&mut self) -> Outcome {
        // Kill them all at once, or the later ranks would report the deaths of the earlier ones.
        self.ranks.iter().for_each(Process::kill_group);
        Outcome { ranks: self.ranks.iter_mut().map(Process::end).collect() }
    }
}

/// The leader of a process group. It is reaped last, so that its id cannot be reused while we may
/// still signal it.
#[derive(Debug)]
struct Process {
    child: Child,
    log: NamedTempFile,
    is_reaped: bool,
}

impl Process {
    fn start(mut command: Command) -> Self {
        for (name, _) in env::vars_os() {
            let is_setting = name.as_encoded_bytes().starts_with(b"INFINICCL_");
            if is_setting && name != "INFINICCL_LOG" && !sets(&command, &name) {
                command.env_remove(name);
            }
        }
        let log = tempfile::Builder::new().append(true).tempfile().expect("a file for the output");
        let stream = || log.as_file().try_clone().expect("a descriptor for the output");
        let child = spawn_group(command.stdout(stream()).stderr(stream()));
        Self { child, log, is_reaped: false }
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("the output is readable")).into_owned()
    }

    fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        process::waitid(WaitId::Pid(self.pid()), options).expect("it is our child").is_some()
    }

    fn kill_group(&self) {
        if !self.is_reaped {
            _ = process::kill_process_group(self.pid(), Signal::KILL);
        }
    }

    fn end(&mut self) -> Ending {
        self.kill_group();
        self.is_reaped = true;
        Ending { status: self.child.wait().expect("it is our child"), output: self.output() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
