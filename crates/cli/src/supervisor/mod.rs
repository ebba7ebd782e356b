//! The supervisor: the process that the user started. It forwards signals and input, prints output,
//! and decides when the job ends.

mod culprit;
mod failure;
mod grace;
mod hosts;
mod lines;
mod logs;
mod output;
mod replace;
mod roster;
mod timers;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal};
use std::time::Duration;

use iccl_core::settings::Env;
use iccl_core::{Context, ErrorDetail, RankList, Result, Settings};
use rustix::io::Errno;
use rustix::process::Signal;

use self::culprit::Failures;
use self::failure::{Failure, status_after};
use self::hosts::Host;
pub(crate) use self::hosts::{NodeInfo, RankBlock, Site};
use self::logs::Logs;
use self::output::{Output, OutputEvent};
use self::replace::Replacement;
use self::timers::Timers;
use crate::agent::OMP_NUM_THREADS;
use crate::job::Options;
use crate::protocol::{Connection, LaunchSpec, Report, Request};
use crate::sys::{self, PollSet, SignalFd};

/// The signals that the supervisor forwards to the ranks instead of acting on them.
pub(crate) const FORWARDED_SIGNALS: [Signal; 7] = [
    Signal::INT,
    Signal::TERM,
    Signal::HUP,
    Signal::QUIT,
    Signal::USR1,
    Signal::USR2,
    Signal::TSTP,
];

/// The forwarded signals that ask a program to terminate.
pub(crate) const TERMINATION_SIGNALS: [Signal; 4] =
    [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// How long the other ranks have to report their errors and exit after one has failed.
const FAILURE_GRACE: Duration = Duration::from_secs(2);

/// How long the report of a failure is delayed, so that its cause can arrive. Peers can notice a
/// crash and exit before the kernel has torn down the crashed process, or before its status has
/// crossed the network.
const DIAGNOSIS_DELAY: Duration = Duration::from_millis(100);

/// How long we wait for a host or a reader that does not respond while the job is ending.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// How often a job in the background retries reading the terminal.
const INPUT_RETRY: Duration = Duration::from_millis(200);

/// Runs a job, and returns its exit status. `root` is the address of rank 0's host, in a job on
/// several hosts.
pub(crate) fn run(blocks: Vec<RankBlock>, root: Option<String>, options: Options) -> Result<u8> {
    let remote = blocks.iter().any(|block| block.remote_agent().is_some());
    let timeout = remote.then(Settings::from_env).transpose()?.map(|settings| settings.timeout);
    let wanted: Vec<_> =
        FORWARDED_SIGNALS.into_iter().filter(|&signal| !sys::is_ignored(signal)).collect();
    let signals = SignalFd::open(&wanted).context("take over signals")?;
    // With these blocked, reading the terminal from the background fails instead of stopping us,
    // and writing beyond `ulimit -f` fails instead of killing us.
    sys::block(&[Signal::TTIN, Signal::XFSZ]);
    sys::reset_sigchld();

    let size = blocks.iter().map(|block| block.placement.ranks.len()).sum();
    let rank_0_is_remote = blocks.first().is_some_and(|block| block.remote_agent().is_some());
    // Ranks are outside the terminal's job control, and would take input meant for the shell.
    let relay_input = rank_0_is_remote || io::stdin().is_terminal();
    let replacement = Replacement::of(&blocks, size, &options)?;
    let log_dir = options.log_dir.as_deref();
    if let Some(directory) = log_dir {
        Logs::create(directory, size)?;
    }
    let mut hosts = hosts::connect(&blocks, &options.program)?;
    let output = Output::start(size, options.label, log_dir).context("pass on output")?;
    for (host, RankBlock { node, placement, command, env, .. }) in hosts.iter_mut().zip(blocks) {
        let restarts = replacement.is_some().then(|| vec![0; placement.ranks.len()]);
        let listen = root.is_some() && placement.ranks.contains(&0) && restarts.is_none();
        let env = shared_variables().chain(env).collect();
        let backend_env = node.map(|node| node.backend_env).unwrap_or_default();
        let pin = options.pin;
        let streams = output.streams.clone();
        host.spec = Some(LaunchSpec {
            placement,
            command,
            env,
            backend_env,
            pin,
            nccl: options.nccl,
            listen,
            relay_input,
            streams,
            heartbeats: restarts.is_some() && host.is_remote(),
            restarts,
        });
    }
    let mut supervisor = Supervisor {
        started: false,
        hosts,
        signals,
        output,
        root,
        store: None,
        relay_input,
        keep_going: options.keep_going,
        replacement,
        grace: options.grace,
        last_succeeded: false,
        wants_input: false,
        running: (0..size).collect(),
        failures: Failures::default(),
        status: None,
        termination_signal: None,
        ending: false,
        postponed_end: None,
        output_status: None,
        timers: Timers::new(),
    };
    if let Some(timeout) = timeout {
        supervisor.timers.set(Timer::StartTimeout, timeout);
    }
    let outcome = supervisor.run().context("look after the job");
    hosts::disconnect(supervisor.hosts);
    let has_recovered = supervisor.keep_going && supervisor.last_succeeded && !supervisor.ending;
    let status = supervisor.status.filter(|_| !has_recovered).or(supervisor.output_status);
    outcome.map(|()| status.unwrap_or(0))
}

/// The user's values of variables that agents would otherwise choose. Other hosts need them too.
fn shared_variables() -> impl Iterator<Item = (OsString, OsString)> {
    let value = |name: &str| Some((name.into(), Env::process().get(name)?.into()));
    ["MASTER_PORT", OMP_NUM_THREADS].into_iter().filter_map(value)
}

struct Supervisor {
    hosts: Vec<Host>,
    signals: SignalFd,
    output: Output,
    root: Option<String>,
    store: Option<(String, u16)>,
    /// Whether all agents have said that they are ready. No rank starts before then.
    started: bool,
    relay_input: bool,
    keep_going: bool,
    replacement: Option<Replacement>,
    /// How long ranks may keep running after a signal.
    grace: Duration,
    /// Whether the rank that ended last did so with success.
    last_succeeded: bool,
    wants_input: bool,
    running: BTreeSet<usize>,
    failures: Failures,
    /// The job's status, once something has gone wrong.
    status: Option<u8>,
    /// The last of the [`TERMINATION_SIGNALS`] that was received.
    termination_signal: Option<Signal>,
    /// Whether we have begun to terminate the ranks. Their exits are then not reported as failures.
    ending: bool,
    /// The status with which the job is to end when the grace period is over.
    postponed_end: Option<u8>,
    /// The status of a job that has lost output, unless a rank fails.
    output_status: Option<u8>,
    timers: Timers<Timer>,
}

enum Event {
    Signal,
    Output,
    Input,
    Report(usize),
    Writable(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Timer {
    StartTimeout,
    ReportFailure,
    EndRanks,
    Grace,
    HostTimeout,
    CheckHosts,
    OutputTimeout,
    RetryInput,
}

impl Supervisor {
    fn run(&mut self) -> io::Result<()> {
        loop {
            for event in self.wait()? {
                match event {
                    Event::Signal => {
                        let signal = self.signals.next()?;
                        self.on_signal(signal);
                    }
                    Event::Output => match self.output.next_event() {
                        Some(event) => self.on_output_event(event),
                        None => return Ok(()),
                    },
                    Event::Input => self.forward_input(),
                    Event::Report(host) => self.read_reports(host),
                    Event::Writable(host) => {
                        self.hosts[host].connection.iter_mut().for_each(Connection::flush);
                    }
                }
            }
            while let Some(timer) = self.timers.take_due() {
                match timer {
                    Timer::StartTimeout => self.on_start_timeout(),
                    Timer::ReportFailure => self.report_failure(&self.running.clone()),
                    Timer::EndRanks => self.end_remaining_ranks(),
                    Timer::Grace => self.end_grace(),
                    Timer::HostTimeout => self.on_host_timeout(),
                    Timer::CheckHosts => self.check_hosts(),
                    Timer::RetryInput => self.wants_input = true,
                    Timer::OutputTimeout => {
                        let cause =
                            self.termination_signal.map(|signal| status_after(signal.as_raw()));
                        self.status = self.status.or(cause);
                        return Ok(());
                    }
                }
            }
            let may_be_saving = self.is_in_grace() && !self.is_idle();
            if self.termination_signal.is_some() && self.running.is_empty() && !may_be_saving {
                self.timers.set(Timer::OutputTimeout, SHUTDOWN_TIMEOUT);
            }
            if self.hosts.iter().all(|host| host.connection.is_none()) {
                self.running.clear();
                self.report_later_failures();
                self.output.close();
            }
        }
    }

    fn wait(&mut self) -> io::Result<Vec<Event>> {
        let stdin = io::stdin();
        let mut poll_set = PollSet::new();
        poll_set.readable(&self.signals, Event::Signal);
        if self.wants_input {
            poll_set.readable(&stdin, Event::Input);
        }
        for (index, host) in self.hosts.iter().enumerate() {
            if let Some(connection) = &host.connection {
                poll_set.readable(connection, Event::Report(index));
                if let Some(writer) = connection.blocked_writer() {
                    poll_set.writable(writer, Event::Writable(index));
                }
            }
        }
        poll_set.readable(&self.output.doorbell, Event::Output);
        poll_set.wait(self.timers.deadline())
    }

    fn broadcast(&mut self, request: &Request) {
        if self.started {
            for host in &mut self.hosts {
                host.send(request);
            }
        }
    }

    fn running_ranks(&self) -> RankList {
        RankList(self.running.iter().copied().collect())
    }

    fn on_output_event(&mut self, event: OutputEvent) {
        match event {
            OutputEvent::Printed { rank, stream, bytes } => {
                if let Some(host) = self.hosts.iter_mut().find(|host| host.ranks.contains(&rank)) {
                    host.send(&Request::Printed { rank, stream, bytes });
                }
            }
            OutputEvent::WriteFailed(error) if error.kind() == ErrorKind::BrokenPipe => {
                self.fail_output(status_after(libc::SIGPIPE));
            }
            OutputEvent::WriteFailed(error) => {
                self.output.print_message(&format!("cannot write the ranks' output: {error}"));
                self.fail_output(1);
            }
            OutputEvent::LogFailed(error) => {
                self.output.print_message(&format!("{error}; the job goes on without its logs"));
                self.output_status.get_or_insert(1);
            }
        }
    }

    /// Ends the job because its output cannot be written. During a grace period that is postponed,
    /// since the Ctrl-C that we forwarded also kills a `tee` that reads our output.
    fn fail_output(&mut self, status: u8) {
        self.output_status = Some(status);
        if self.is_in_grace() { self.postponed_end = Some(status) } else { self.end(status) }
    }

    /// Sends one fragment of input to rank 0. The next waits for [`Report::InputConsumed`].
    fn forward_input(&mut self) {
        self.wants_input = false;
        let mut buffer = [0; 32 << 10];
        match rustix::io::read(io::stdin(), &mut buffer) {
            Err(Errno::IO | Errno::AGAIN) => self.timers.set(Timer::RetryInput, INPUT_RETRY),
            read => self.hosts[0].send(&Request::Input(buffer[..read.unwrap_or(0)].into())),
        }
    }

    fn read_reports(&mut self, index: usize) {
        match self.hosts[index].reports() {
            Ok(reports) => {
                for report in reports {
                    self.on_report(index, report);
                }
                self.heard_from(index);
            }
            Err(cause) => {
                let was_ready = self.started && self.hosts[index].ready;
                let what = if was_ready { "lost the agent" } else { "cannot start an agent" };
                self.fail_host(index, &format!("{what}: {cause}"), 255);
            }
        }
    }

    fn on_report(&mut self, index: usize, report: Report) {
        match report {
            Report::Ready { .. } if self.started => {
                let (host, store) = (&mut self.hosts[index], self.store.clone());
                host.ready = true;
                host.send(&Request::Start { root: None, store });
            }
            Report::Ready { port, store_port } => {
                if let Some(port) = store_port {
                    let host = self.root.as_deref().unwrap_or("127.0.0.1");
                    self.store = Some((host.trim_matches(['[', ']']).into(), port));
                }
                if let (Some(root), Some(port)) = (&mut self.root, port) {
                    *root += &format!(":{port}");
                }
                self.hosts[index].ready = true;
                self.started = self.hosts.iter().all(|host| host.ready);
                self.broadcast(&Request::Start {
                    root: self.root.clone().filter(|_| self.replacement.is_none()),
                    store: self.store.clone(),
                });
                self.wants_input = self.relay_input && self.started;
                if self.started {
                    self.timers.cancel(Timer::StartTimeout);
                }
            }
            Report::Failed { message, status } => {
                self.on_agent_failed(index);
                self.fail_host(index, &message, status);
            }
            Report::InputConsumed => self.wants_input = true,
            Report::Output { rank, stream, bytes } => self.output.print(rank, stream, bytes),
            Report::Started { pids } => {
                self.hosts[index].started();
                for (rank, pid) in self.hosts[index].ranks.clone().zip(pids) {
                    self.on_rank_started(index, rank, pid);
                }
            }
            Report::Restarted { rank, pid } => self.on_rank_started(index, rank, pid),
            Report::RestartFailed { rank, message, status } => {
                self.on_restart_failed(index, rank, &message, status);
            }
            Report::JoinRequested { ticket, rank, restarts, handle } => {
                self.on_join_request(index, (rank, restarts), ticket, handle);
            }
            Report::JoinWithdrawn { ticket, rank, timed_out } => {
                self.on_join_withdrawn(index, rank, ticket, timed_out);
            }
            Report::Heartbeat => {}
            Report::CallFailed { rank, error } => {
                self.failures
                    .record_error(rank, (!error.is_empty()).then(|| ErrorDetail::decode(&error)));
            }
            Report::Exited { rank, status } => {
                tracing::debug!(rank, status, "a rank has ended");
                self.running.remove(&rank);
                let failure = self.failures.exited(rank, status);
                self.last_succeeded = failure.is_none();
                match failure.map(|failure| self.replace_rank(index, rank, failure)) {
                    None => self.close_roster(rank, "has finished".into()),
                    Some(Some(failure)) => self.fail(failure),
                    Some(None) => {}
                }
            }
            Report::Idle => self.hosts[index].idle = true,
            Report::Done => self.hosts[index].connection = None,
        }
    }

    fn fail_host(&mut self, index: usize, message: &str, status: u8) {
        let host = &mut self.hosts[index];
        host.connection = None;
        self.running.retain(|rank| !host.ranks.contains(rank));
        let mut failure = Some(Failure::of_host(host.name.as_deref(), message, status));
        if self.started && self.replacement.is_some() {
            failure = failure.and_then(|failure| self.replace_host(index, failure));
        }
        if let Some(failure) = failure {
            self.fail(failure);
        }
        if !self.started {
            self.end(status);
        }
    }

    fn fail(&mut self, failure: Failure) {
        if !self.ending {
            if self.keep_going {
                self.status = Some(failure.status);
            }
            self.failures.push(failure);
            self.timers.set(Timer::ReportFailure, DIAGNOSIS_DELAY);
            self.timers.set(Timer::EndRanks, FAILURE_GRACE);
        }
    }

    /// Prints the culprit's failure, unless the culprit is among `awaited`. With `--keep-going`,
    /// every failure is printed.
    fn report_failure(&mut self, awaited: &BTreeSet<usize>) {
        while (self.keep_going || self.status.is_none())
            && let Some((lines, status)) = self.failures.describe_first(awaited)
        {
            for line in &lines {
                self.output.print_message(line);
            }
            self.status.get_or_insert(status);
        }
    }

    fn report_first_failure(&mut self) {
        self.report_failure(&BTreeSet::new());
    }

    fn report_later_failures(&mut self) {
        self.report_first_failure();
        for line in &self.failures.describe_rest() {
            self.output.print_message(line);
        }
    }

    fn end_remaining_ranks(&mut self) {
        self.report_first_failure();
        if self.keep_going {
            return;
        } else if self.is_in_grace() {
            self.postponed_end = Some(1);
            return;
        }
        if !self.ending && !self.running.is_empty() {
            self.report_later_failures();
            self.output.print_message(&format!("ending {}", self.running_ranks()));
        }
        self.end(1);
    }

    /// Terminates the ranks now. The job's status is `status`, unless it had failed already.
    fn end(&mut self, status: u8) {
        self.report_first_failure();
        self.status.get_or_insert(status);
        self.ending = true;
        self.timers.cancel(Timer::Grace);
        self.abandon_new_agents();
        self.broadcast(&Request::End);
        self.timers.set(Timer::HostTimeout, SHUTDOWN_TIMEOUT);
        if !self.started {
            for host in &mut self.hosts {
                host.connection = None;
            }
        }
    }

    fn on_start_timeout(&mut self) {
        if let Some(index) = self.hosts.iter().position(|host| !host.ready) {
            self.fail_host(index, "no agent answered within INFINICCL_TIMEOUT", 255);
        }
    }

    /// Stops waiting for hosts whose ranks should have exited by now. Other hosts may still have
    /// output.
    fn on_host_timeout(&mut self) {
        for host in &mut self.hosts {
            let left: Vec<_> = self.running.range(host.ranks.clone()).copied().collect();
            if !left.is_empty() && host.connection.take().is_some() {
                self.output
                    .print_message(&format!("gave up waiting for {} to end", RankList(left)));
            }
        }
    }
}
