//! Runs other programs so that a test can neither hang nor depend on how it was started.
//!
//! Tests use [`output_of`] in place of `Command::output` and `Command::status`, which wait for
//! ever. A test that talks to a running child starts it after [`reset_signals`], and reads its
//! output through a [`TimedReader`].

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, mem, ptr, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal};
use tempfile::NamedTempFile;

/// Only a hang should reach this, however loaded the machine is.
pub(crate) fn default_limit() -> Duration {
    Duration::from_secs(if crate::is_full() { 1800 } else { 120 })
}

pub(crate) const POLL_EVERY: Duration = Duration::from_millis(5);

/// Makes `command` start with no signal ignored or blocked.
///
/// Both states are inherited. A script's background commands ignore SIGINT and SIGQUIT, and those
/// of `nohup` ignore SIGHUP, so a child would otherwise never see these signals from its test.
pub fn reset_signals(command: &mut Command) -> &mut Command {
    let reset = || {
        // SAFETY: the default action runs no code of ours, and `signal` merely fails for SIGKILL
        // and SIGSTOP. All zeros is the empty set on Linux, and the old mask is not asked for.
        unsafe {
            for number in libc::SIGHUP..=libc::SIGSYS {
                libc::signal(number, libc::SIG_DFL);
            }
            libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
        }
        Ok(())
    };
    // SAFETY: `reset` calls only async-signal-safe functions, and allocates nothing.
    unsafe { command.pre_exec(reset) }
}

/// Starts `command` with no input, as the leader of a process group. It dies with this thread.
pub(crate) fn spawn_group(command: &mut Command) -> Child {
    reset_signals(command).stdin(Stdio::null()).process_group(0);
    // A test that is killed runs no destructor.
    let die_with_test = || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(die_with_test) };
    command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"))
}

/// Runs `command` with no input, and returns its status and output. Panics if it hangs.
#[track_caller]
pub fn output_of(command: &mut Command) -> Output {
    output_within(command, default_limit())
}

/// As [`output_of`], but kills the command's process group and panics after `limit`.
#[track_caller]
pub fn output_within(command: &mut Command, limit: Duration) -> Output {
    // Unlike pipes, files need no reader, and no process that is left behind can hold them up.
    let logs = [(); 2].map(|()| NamedTempFile::new().expect("a file for the output"));
    let [stdout, stderr] = logs.each_ref().map(|log| log.reopen().expect("the file exists"));
    let mut child = spawn_group(command.stdout(stdout).stderr(stderr));
    let read_logs = || logs.each_ref().map(|log| fs::read(log).expect("the output is readable"));
    let deadline = Instant::now() + limit;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait().expect("it is our child") {
            let [stdout, stderr] = read_logs();
            return Output { status, stdout, stderr };
        }
        thread::sleep(POLL_EVERY);
    }
    _ = process::kill_process_group(Pid::from_child(&child), Signal::KILL);
    _ = child.wait();
    let printed = read_logs().concat();
    panic!("{command:?} did not end within {limit:?}\n{}", String::from_utf8_lossy(&printed));
}

/// A pipe, socket or terminal whose reads fail with `TimedOut` once a deadline has passed.
#[derive(Debug)]
pub struct TimedReader<R> {
    source: R,
    deadline: Instant,
}

impl<R> TimedReader<R> {
    /// Reads `source` for as long as a job may take by default.
    pub fn new(source: R) -> Self {
        Self { source, deadline: Instant::now() + default_limit() }
    }
}

impl<R: Read + AsFd> Read for TimedReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let remaining = self.deadline.saturating_duration_since(Instant::now());
        let timeout = Timespec::try_from(remaining).map_err(io::Error::other)?;
        let mut fds = [PollFd::new(&self.source, PollFlags::IN)];
        if remaining.is_zero() || poll(&mut fds, Some(&timeout))? == 0 {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.source.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    #[should_panic(expected = "did not end within")]
    fn a_command_that_hangs_fails_the_test() {
        output_within(Command::new("sleep").arg("600"), Duration::from_millis(50));
    }

    #[test]
    fn a_read_from_a_silent_pipe_times_out() {
        let (source, _writer) = io::pipe().unwrap();
        let mut reader = TimedReader { source, deadline: Instant::now() + POLL_EVERY };
        assert_eq!(reader.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn a_signal_that_would_be_inherited_as_ignored_reaches_the_child() {
        let mut command = Command::new("sh");
        // SAFETY: the closure only calls `signal`, which is async-signal-safe, and sets no handler.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_IGN);
                Ok(())
            })
        };
        let output = output_of(command.args(["-c", "kill -INT $$"]));
        assert_eq!(output.status.signal(), Some(libc::SIGINT));
    }
}
