//! One host's rank processes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Command, Stdio};

use iccl_core::settings::Env;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit};

use super::Failure;
use super::pin::Binding;
use super::streams::{Inlet, Outlet};
use crate::sys::Prelude;
use crate::variables::{JOB_ADDRESS, PLACE, RENDEZVOUS_FD, STORE};
use crate::wire::{Assignment, Report};

/// How many threads OpenMP, and with it PyTorch and most BLAS libraries, start.
pub(crate) const THREADS: &str = "OMP_NUM_THREADS";

pub(super) struct Ranks {
    first: usize,
    streams: usize,
    running: HashMap<Pid, usize>,
    deaths: Deaths,
    pub(super) inlet: Inlet,
    /// Every stream of the first rank, then of the second, and so on.
    pub(super) outlets: Vec<Outlet>,
}

impl Ranks {
    /// Starts the ranks. Rank 0 inherits `listener`, which the others reach at `root`. `bindings` are
    /// by local rank, and none if the ranks are not to be pinned.
    pub(super) fn start(
        assignment: &Assignment,
        root: Option<&str>,
        store: Option<(String, u16)>,
        listener: Option<TcpListener>,
        bindings: &[Binding],
    ) -> Result<Self, Failure> {
        let Assignment { placement, command, env, .. } = assignment;
        let (program, args) = command.split_first().ok_or(io::Error::other("no program"))?;
        let sets_threads = assignment.variable(THREADS).is_none();
        // We hold three descriptors a rank. The ranks get the user's limit back.
        let limit = process::getrlimit(Resource::Nofile);
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let store = store
            .into_iter()
            .flat_map(|(host, port)| STORE.into_iter().zip([host, port.to_string()]));
        let store = Vec::from_iter(store.filter(|(name, _)| Env::process().get(name).is_none()));

        let mut listener = listener.map(OwnedFd::from);
        let mut ranks = Self {
            first: placement.ranks.start,
            streams: assignment.streams.len(),
            running: HashMap::new(),
            deaths: Deaths::new()?,
            inlet: Inlet::default(),
            outlets: Vec::new(),
        };
        for (rank, local_rank) in placement.ranks.clone().zip(placement.first_local..) {
            let mut command = Command::new(program);
            command.args(args).envs(store.iter().cloned()).envs(env.iter().cloned());
            let place = [rank, placement.size, local_rank, placement.local_size];
            for (name, value) in PLACE.into_iter().zip(place) {
                let value = value.to_string();
                command.env(name, &value).env(format!("INFINICCL_{name}"), &value);
            }
            let inherit = listener.take();
            let fd = inherit.as_ref().map(|fd| fd.as_raw_fd().to_string());
            for (name, value) in [(JOB_ADDRESS, root), (RENDEZVOUS_FD, fd.as_deref())] {
                match value {
                    Some(value) => command.env(name, value),
                    None => command.env_remove(name),
                };
            }
            let binding = bindings.get(local_rank);
            command
                .envs(binding.filter(|_| sets_threads).map(|it| (THREADS, it.threads.to_string())));
            let cpus = binding.and_then(|binding| binding.cpus);
            Prelude { blocked: &[], cpus, descriptor_limit: Some(limit), inherit }
                .attach(&mut command);
            let spawned = ranks.spawn(rank, command, assignment);
            spawned.map_err(|cause| explain(program, rank, placement.ranks.len(), &cause))?;
        }
        Ok(ranks)
    }

    fn spawn(&mut self, rank: usize, mut command: Command, job: &Assignment) -> io::Result<()> {
        command.stdin(match rank {
            0 if job.relay_input => self.inlet.open()?.into(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        for (stream, &kind) in job.streams.iter().enumerate() {
            let (outlet, theirs) = Outlet::open(rank, stream, kind)?;
            self.outlets.push(outlet);
            if stream == 0 {
                command.stdout(theirs.try_clone()?);
            }
            command.stderr(theirs);
        }
        let pid = Pid::from_child(&command.spawn()?);
        tracing::debug!(rank, %pid, "started a rank");
        self.deaths.watch(pid);
        self.running.insert(pid, rank);
        Ok(())
    }

    /// The ranks that are running, in order. Each leads a process group.
    pub(super) fn pids(&self) -> Vec<Pid> {
        let mut pids = Vec::from_iter(self.running.keys().copied());
        pids.sort_by_key(|pid| self.running[pid]);
        pids
    }

    pub(super) fn shown(&mut self, rank: usize, stream: usize, bytes: usize) {
        self.outlets[(rank - self.first) * self.streams + stream].shown(bytes);
    }

    /// Reports the ranks among `dead`, in the order in which they died.
    pub(super) fn bury(&mut self, dead: &[(Pid, i32)]) -> Vec<Report> {
        let mut dead = dead.to_vec();
        self.deaths.sort(&mut dead);
        let report = |(pid, status): (Pid, i32)| {
            let rank = self.running.remove(&pid)?;
            Some(Report::Exited { rank, status })
        };
        dead.into_iter().filter_map(report).collect()
    }
}

fn explain(program: &OsStr, rank: usize, ranks: usize, cause: &io::Error) -> Failure {
    let mut failure = Failure::cannot(format_args!("run {program:?} as rank {rank}"), cause);
    // The statuses are the shell's.
    match cause.kind() {
        ErrorKind::NotFound => failure.status = 127,
        ErrorKind::PermissionDenied => failure.status = 126,
        _ if Errno::from_io_error(cause) == Some(Errno::MFILE) => {
            let limit = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let need = 3 * ranks + 20;
            failure.message +=
                &format!("; {ranks} ranks need {need} descriptors, and `ulimit -Hn` is {limit}");
        }
        _ => {}
    }
    failure
}

/// The order in which processes died. `wait` returns the dead in order of birth, but epoll lists
/// descriptors in the order in which they became ready.
struct Deaths {
    epoll: OwnedFd,
    pidfds: Vec<OwnedFd>,
    order: HashMap<u64, usize>,
}

impl Deaths {
    fn new() -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, pidfds: Vec::new(), order: HashMap::new() })
    }

    /// Before Linux 5.3 this does nothing, and deaths in the same instant stay unordered.
    fn watch(&mut self, pid: Pid) {
        if let Ok(pidfd) = process::pidfd_open(pid, PidfdFlags::empty()) {
            let data = EventData::new_u64(pid.as_raw_pid() as u64);
            let _ = epoll::add(&self.epoll, &pidfd, data, EventFlags::IN | EventFlags::ONESHOT);
            self.pidfds.push(pidfd);
        }
    }

    fn sort(&mut self, dead: &mut [(Pid, i32)]) {
        let mut events = Vec::with_capacity(self.pidfds.len() + 1);
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
        for event in events {
            self.order.insert(event.data.u64(), self.order.len());
        }
        dead.sort_by_key(|(pid, _)| self.order.get(&(pid.as_raw_pid() as u64)).copied());
    }
}
