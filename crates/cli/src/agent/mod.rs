//! The agent: the process that starts, monitors and terminates one host's ranks.

mod pin;
mod ports;
mod processes;
mod ranks;
mod replace;
mod signals;
mod stdio;
mod subreaper;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, PipeReader};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use iccl_bootstrap::broker::{Answer, BrokerServer};
use iccl_bootstrap::culprit::ReportReceiver;
use iccl_core::Context;
use rustix::process::{self, Pid, Signal, WaitOptions};

pub(crate) use self::pin::{LIST_DEVICES_FLAG, list_devices};
pub(crate) use self::ranks::OMP_NUM_THREADS;
use self::ranks::Ranks;
use self::signals::PendingSignal;
use crate::protocol::{Connection, Report, Request};
use crate::supervisor::FORWARDED_SIGNALS;
use crate::sys::{self, PollSet, SignalFd};
use crate::variables::JOB_SECRET;

/// How long processes that outlive the ranks, such as a `tee`, have to finish by themselves.
const LINGER: Duration = Duration::from_millis(500);

/// The time between SIGTERM and SIGKILL.
const KILL_AFTER: Duration = Duration::from_secs(1);

/// The interval between calls of [`PendingSignal::bypass_idle_wrappers`].
const CHECK_WRAPPERS_EVERY: Duration = Duration::from_secs(1);

/// Runs an agent for the supervisor at the other end of the standard streams. Call it before any
/// thread starts. `program` is the path to this executable.
///
/// # Errors
///
/// If the agent cannot be started.
pub(crate) fn serve_as_agent(program: &Path) -> iccl_core::Result<()> {
    let reader = io::stdin().as_fd().try_clone_to_owned();
    let writer = io::stdout().as_fd().try_clone_to_owned();
    reader.and_then(|reader| serve(reader, writer?, program)).context("start an agent")
}

/// Forks an agent, which reads requests from `reader` and writes reports to `writer`. This process
/// becomes its reaper.
pub(crate) fn serve(reader: OwnedFd, writer: OwnedFd, program: &Path) -> io::Result<()> {
    // In a session of their own, these processes get the terminal's signals only as requests. A
    // remote shell may have started a session already.
    let _ = process::setsid();
    // A job scheduler signals every process of a job, but only the supervisor is to react.
    sys::block(&FORWARDED_SIGNALS);
    sys::reset_sigchld();
    subreaper::adopt_orphans(c"iccl-reaper")?;
    let (reaper_pipe, held_by_reaper) = io::pipe()?;
    let Some(agent) = sys::fork()? else {
        drop(held_by_reaper);
        if let Ok(mut connection) = Connection::to_supervisor(reader, writer) {
            let last = run_agent(&mut connection, &reaper_pipe, program)
                .map_or_else(Report::from, |()| Report::Done);
            subreaper::kill_all();
            let _ = connection.send(&last);
        }
        sys::exit()
    };
    let waited = process::waitpid(Some(agent), WaitOptions::empty());
    subreaper::kill_all();
    Ok(waited.map(drop)?)
}

/// The error that stops an agent, with the exit status that it suggests for the job.
struct AgentError {
    message: String,
    status: u8,
}

impl AgentError {
    fn cannot(action: impl std::fmt::Display, cause: &io::Error) -> Self {
        Self { message: format!("cannot {action}: {cause}"), status: 1 }
    }
}

impl From<io::Error> for AgentError {
    fn from(cause: io::Error) -> Self {
        Self::cannot("look after the ranks", &cause)
    }
}

impl From<AgentError> for Report {
    fn from(AgentError { message, status }: AgentError) -> Self {
        Self::Failed { message, status }
    }
}

fn run_agent(
    connection: &mut Connection<Request, Report>,
    reaper_pipe: &PipeReader,
    program: &Path,
) -> Result<(), AgentError> {
    process::setsid().map_err(io::Error::from)?;
    subreaper::adopt_orphans(c"iccl-agent")?;
    let children = SignalFd::open(&[Signal::CHILD])?;

    let Request::Prepare(mut spec) = connection.receive()? else { return Ok(()) };
    spec.preload_drop_in().map_err(|error| AgentError { message: error.to_string(), status: 1 })?;
    let listener = spec.listen.then(ports::listen).transpose();
    let listener =
        listener.map_err(|cause| AgentError::cannot("bind a port for rank 0", &cause))?;
    let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
    // Most programs need no store, so the job goes on without one.
    let reserved = spec.placement.ranks.contains(&0).then(ports::reserve).and_then(Result::ok);
    let store_port = reserved.as_ref().map(|(port, _)| *port);
    connection.send(&Report::Ready { port: address.map(|address| address.port()), store_port })?;

    let Request::Start { root, store } = connection.receive()? else { return Ok(()) };
    let bindings = spec.pin.then(|| pin::bindings(&spec, program)).flatten();
    // If this socket cannot be bound, the job still runs, and the first rank to fail is taken for
    // the culprit.
    let bind = |job: OsString| ReportReceiver::bind(job.to_str()?, spec.placement.ranks.start).ok();
    let error_reports = spec.variable("INFINICCL_JOB").and_then(bind);
    let secret = spec.variable(JOB_SECRET).filter(|_| spec.restarts.is_some());
    let broker = secret.map(|secret| BrokerServer::bind(&secret.to_string_lossy())).transpose();
    let broker = broker.map_err(|cause| AgentError::cannot("listen for the ranks", &cause))?;
    let name = broker.as_ref().map(|broker| broker.name().into());
    let next_heartbeat = spec.heartbeats.then(Instant::now);
    let ranks = Ranks::start(spec, root, name, store, listener, bindings.unwrap_or_default())?;
    connection
        .send(&Report::Started { pids: ranks.pids().into_iter().map(Pid::as_raw_pid).collect() })?;
    let agent = Agent {
        connection,
        reaper_pipe,
        children,
        error_reports,
        broker,
        undecided: HashSet::new(),
        next_heartbeat,
        groups: ranks.pids(),
        ranks,
        childless: false,
        pending_signals: Vec::new(),
        wrappers_checked: Instant::now(),
        shutdown: None,
    };
    Ok(agent.run()?)
}

struct Agent<'a> {
    connection: &'a mut Connection<Request, Report>,
    /// This pipe closes if the reaper dies.
    reaper_pipe: &'a PipeReader,
    children: SignalFd,
    error_reports: Option<ReportReceiver>,
    /// Where the ranks' join requests arrive, if ranks can be replaced.
    broker: Option<BrokerServer>,
    /// The failed ranks of which the supervisor has yet to say whether they are replaced.
    undecided: HashSet<usize>,
    next_heartbeat: Option<Instant>,
    ranks: Ranks,
    /// The ranks' process groups, which may outlast them.
    groups: Vec<Pid>,
    /// Whether the ranks and everything that they started are gone.
    childless: bool,
    /// The forwarded signals whose grace period has not run out.
    pending_signals: Vec<PendingSignal>,
    /// When `pending_signals` were last checked for wrappers that do not forward them.
    wrappers_checked: Instant,
    /// The next step in terminating all processes, and when it is due.
    shutdown: Option<(ShutdownStep, Instant)>,
}

#[derive(Clone, Copy)]
enum ShutdownStep {
    /// Send SIGTERM to the processes that have outlived the ranks.
    Terminate,
    Kill,
}

enum Event {
    Request,
    ReaperDied,
    CallFailed,
    Join,
    ChildExited,
    InputWritable,
    Output(usize),
}

impl Agent<'_> {
    fn run(mut self) -> io::Result<()> {
        loop {
            while let Some(request) = self.connection.next()? {
                self.handle_request(request)?;
            }
            if self.is_idle() && self.ranks.outputs.iter().all(|output| output.is_closed()) {
                return Ok(());
            }
            for event in self.wait()? {
                match event {
                    Event::Request => self.connection.fill()?,
                    Event::ReaperDied => return Err(io::Error::other("iccl-reaper was killed")),
                    Event::CallFailed => self.relay_errors()?,
                    Event::Join => self.relay_joins()?,
                    Event::ChildExited => self.reap()?,
                    Event::InputWritable => {
                        if self.ranks.input.write() {
                            self.connection.send(&Report::InputConsumed)?;
                        }
                    }
                    Event::Output(index) => {
                        if let Some(report) = self.ranks.outputs[index].read(self.childless) {
                            self.connection.send(&report)?;
                        }
                    }
                }
            }
            if self.next_wrapper_check().is_some_and(|due| due <= Instant::now()) {
                self.wrappers_checked = Instant::now();
                let pending = self.pending_signals.iter_mut().filter(|it| it.is_pending());
                pending.for_each(PendingSignal::bypass_idle_wrappers);
            }
            match self.shutdown.take_if(|&mut (_, due)| due <= Instant::now()) {
                Some((ShutdownStep::Terminate, _)) => self.end(),
                Some((ShutdownStep::Kill, _)) => self.kill(),
                None => {}
            }
            self.send_heartbeat()?;
        }
    }

    /// Whether no process is left, and none will be started.
    fn is_idle(&self) -> bool {
        self.childless && self.undecided.is_empty()
    }

    fn wait(&self) -> io::Result<Vec<Event>> {
        let outputs = self.ranks.outputs.iter().enumerate();
        let outputs: Vec<_> = outputs.filter_map(|(i, output)| Some((i, output.fd()?))).collect();
        if self.childless && !outputs.is_empty() {
            // Read what is buffered without waiting, since an unrelated process may hold the other
            // end open.
            return Ok(outputs.iter().map(|&(index, _)| Event::Output(index)).collect());
        }
        let mut poll_set = PollSet::new();
        poll_set.readable(self.connection, Event::Request);
        poll_set.readable(self.reaper_pipe, Event::ReaperDied);
        for (index, fd) in outputs {
            poll_set.readable(fd, Event::Output(index));
        }
        if let Some(error_reports) = &self.error_reports {
            poll_set.readable(error_reports, Event::CallFailed);
        }
        for fd in self.broker.iter().flat_map(BrokerServer::poll_fds) {
            poll_set.add(fd, Event::Join);
        }
        poll_set.readable(&self.children, Event::ChildExited);
        if let Some(fd) = self.ranks.input.fd() {
            poll_set.writable(fd, Event::InputWritable);
        }
        let times =
            [self.shutdown.map(|(_, due)| due), self.next_wrapper_check(), self.next_heartbeat];
        poll_set.wait(times.into_iter().flatten().min())
    }

    fn next_wrapper_check(&self) -> Option<Instant> {
        let is_pending = self.pending_signals.iter().any(PendingSignal::is_pending);
        is_pending.then(|| self.wrappers_checked + CHECK_WRAPPERS_EVERY)
    }

    fn handle_request(&mut self, request: Request) -> io::Result<()> {
        match request {
            Request::Input(bytes) => self.ranks.input.push(bytes),
            Request::Printed { rank, stream, bytes } => {
                self.ranks.return_credits(rank, stream, bytes)
            }
            Request::Signal(number) => {
                if let Some(signal) = Signal::from_named_raw(number) {
                    self.shutdown.take_if(|(step, _)| matches!(step, ShutdownStep::Terminate));
                    self.forward_signal(signal);
                }
            }
            Request::GraceOver => {
                self.pending_signals.clear();
                self.linger();
            }
            Request::Suspend => self.signal_groups(Signal::TSTP),
            Request::Resume => self.signal_groups(Signal::CONT),
            Request::End => self.end(),
            Request::Restart { rank, restarts } => self.restart(rank, restarts)?,
            Request::NoRestart { rank } => self.on_decision(rank)?,
            Request::Answer { tickets, answer } => {
                let answer = Answer(answer);
                if let Some(broker) = &mut self.broker {
                    tickets.into_iter().for_each(|ticket| broker.answer(ticket, &answer));
                }
            }
            Request::CancelRosters => self.broker.iter_mut().for_each(BrokerServer::cancel_rosters),
            Request::Prepare(_) | Request::Start { .. } => {}
        }
        Ok(())
    }

    fn signal_groups(&self, signal: Signal) {
        for &group in &self.groups {
            subreaper::signal_group(group, signal);
        }
    }

    fn forward_signal(&mut self, signal: Signal) {
        self.wrappers_checked = Instant::now();
        self.pending_signals.retain(|pending_signal| pending_signal.signal != signal);
        self.pending_signals.push(PendingSignal::start(signal, &self.ranks.pids(), &self.groups));
    }

    /// Starts the [`LINGER`] period, if the ranks have exited and no grace period is running.
    fn linger(&mut self) {
        let has_ranks = !(self.ranks.pids().is_empty() && self.undecided.is_empty());
        if !has_ranks && self.pending_signals.is_empty() && !self.childless {
            self.shutdown.get_or_insert((ShutdownStep::Terminate, Instant::now() + LINGER));
        }
    }

    fn end(&mut self) {
        if !matches!(self.shutdown, Some((ShutdownStep::Kill, _))) {
            self.forward_signal(Signal::TERM);
            self.shutdown = Some((ShutdownStep::Kill, Instant::now() + KILL_AFTER));
        }
    }

    fn kill(&mut self) {
        self.signal_groups(Signal::KILL);
        let ranks = self.ranks.pids();
        // `kill_all` discards the exit statuses of what it kills, so it must wait until the ranks'
        // have been collected.
        if ranks.is_empty() {
            subreaper::kill_all();
        }
        for rank in ranks {
            _ = process::kill_process(rank, Signal::KILL);
        }
        self.shutdown = Some((ShutdownStep::Kill, Instant::now() + KILL_AFTER));
    }

    fn relay_errors(&mut self) -> io::Result<()> {
        let Some(receiver) = &self.error_reports else { return Ok(()) };
        for (rank, error) in receiver.take() {
            self.connection.send(&Report::CallFailed { rank, error })?;
        }
        Ok(())
    }

    fn reap(&mut self) -> io::Result<()> {
        self.children.next()?;
        let (exited, any_left) = subreaper::reap();
        // A rank's error must reach the supervisor before the report that the rank has exited.
        self.relay_errors()?;
        for report in self.ranks.report_exits(&exited) {
            if let (Report::Exited { rank, status: 1.. }, Some(_)) = (&report, &self.broker) {
                self.undecided.insert(*rank);
            }
            self.connection.send(&report)?;
        }
        self.childless = !any_left;
        if self.childless {
            self.shutdown = None;
        } else {
            let ranks = self.ranks.pids();
            for pending_signal in &mut self.pending_signals {
                pending_signal.advance(&ranks);
            }
        }
        self.report_if_idle()
    }

    fn report_if_idle(&mut self) -> io::Result<()> {
        self.linger();
        if self.is_idle() { self.connection.send(&Report::Idle) } else { Ok(()) }
    }
}
