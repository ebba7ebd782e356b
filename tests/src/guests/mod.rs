//! Two emulated machines with Soft-RoCE adapters, for tests on a real verbs stack. This needs root
//! and `.ci/install verbs`.
//!
//! The guests `guest0` and `guest1` see this machine's files, and can write only to `/dev/shm` and
//! `/run`. Adapter `rxeN` has the address 10.77.N.1 in one and 10.77.N.2 in the other, and a Unix
//! socket joins the two. QEMU runs in a network namespace that has only loopback.
//!
//! `boot` starts QEMU, and `init` sets a guest up. A program in a guest is represented here by a
//! process of `run`, which has `serve` start it. A boot takes seconds, and times mean nothing.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::command::{POLL_EVERY, output_of};
use crate::hosts::Namespace;
use crate::job::with_torchrun_variables;
use crate::{Job, Running};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/guests");
const INSTALLATION: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/verbs");

/// Only a hang should reach this, however loaded the machine is.
const BOOT_LIMIT: Duration = Duration::from_secs(600);

/// Whose build of libfabric the programs in the guests load.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Libfabric {
    /// The one that is installed on this machine.
    Debian,
    /// conda-forge's, with its own rdma-core.
    Conda,
}

/// A handle on the guests. They end with the last handle, or with the thread that booted them.
#[derive(Clone, Debug)]
pub struct Guests {
    machines: Arc<Machines>,
    libfabric: Libfabric,
}

#[derive(Debug)]
struct Machines {
    qemus: Vec<Running>,
    namespace: Namespace,
    _directory: TempDir,
    adapters: u8,
    next_port: AtomicU16,
}

impl Guests {
    /// The number of guests.
    pub const COUNT: usize = 2;

    /// Boots guests that have this many adapters each, and use Debian's libfabric.
    pub fn boot(adapters: u8) -> Self {
        assert!(Path::new(INSTALLATION).join("vmlinux").exists(), "run .ci/install verbs");
        let directory = TempDir::with_prefix("iccl-guests-").expect("a temporary directory");
        let namespace = Namespace::new();
        namespace.shell("ip link set lo up", &[]);
        let start = |guest: usize| {
            let mut boot = namespace.command(Path::new(SCRIPTS).join("boot"));
            boot.arg(INSTALLATION).arg(directory.path());
            boot.args([guest.to_string(), adapters.to_string()]);
            Running::start([boot], BOOT_LIMIT)
        };
        let (first, begun) = (start(0), Instant::now());
        while !(1..=adapters).all(|link| directory.path().join(format!("link{link}")).exists()) {
            assert!(begun.elapsed() < BOOT_LIMIT, "QEMU does not listen\n{}", first.output());
            thread::sleep(POLL_EVERY);
        }
        let mut qemus = vec![first, start(1)];
        qemus.iter_mut().for_each(|qemu| _ = qemu.wait_for_output(0, "the guest is ready"));
        let next_port = AtomicU16::new(19000);
        let machines = Machines { qemus, namespace, _directory: directory, adapters, next_port };
        Self { machines: machines.into(), libfabric: Libfabric::Debian }
    }

    /// The same guests, with programs that load `libfabric`.
    #[must_use]
    pub fn with(&self, libfabric: Libfabric) -> Self {
        Self { libfabric, ..self.clone() }
    }

    /// Returns a port that is free in both guests. Each call returns a different one.
    pub fn port(&self) -> u16 {
        self.machines.next_port.fetch_add(1, Ordering::Relaxed)
    }

    /// A command that runs `program` in `guest`, with its own variables and no others. Killing it
    /// kills the program.
    pub fn command(&self, guest: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.machines.namespace.command(Path::new(SCRIPTS).join("run"));
        command.arg(guest.to_string()).arg(program);
        // After `env_clear`, a job could not tell which of its variables have been removed.
        env::vars_os().for_each(|(name, _)| _ = command.env_remove(name));
        command.env("PATH", "/usr/sbin:/usr/bin").env("TMPDIR", "/dev/shm");
        command.envs(env::var_os("INFINICCL_LOG").map(|level| ("INFINICCL_LOG", level)));
        if self.libfabric == Libfabric::Conda {
            let libraries = PathBuf::from(INSTALLATION).join("conda/lib");
            assert!(libraries.exists(), "run .ci/install verbs with micromamba on the PATH");
            command.env("LD_LIBRARY_PATH", libraries);
        }
        command
    }

    /// Runs `script` in `guest` and returns what it prints. Panics if it fails.
    #[track_caller]
    pub fn shell(&self, guest: usize, script: &str) -> String {
        let ended = output_of(self.command(guest, "/run/busybox").args(["sh", "-euc", script]));
        let printed = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
        assert!(ended.status.success(), "{script}\n{printed}\n{}", self.consoles());
        printed
    }

    /// What the guests' kernels have printed.
    pub fn consoles(&self) -> String {
        self.machines.qemus.iter().map(Running::output).collect()
    }

    /// Starts `job` with rank `r` in guest `placement[r]`, using torchrun's variables.
    pub fn start(&self, job: &Job, placement: &[usize]) -> Running {
        let port = self.port();
        job.start_with(|rank, program| self.rank(placement, rank, port, program))
    }

    /// Returns the command with which [`Self::start`] runs `rank`, with the rendezvous at `port`.
    pub fn rank(&self, placement: &[usize], rank: usize, port: u16, program: &OsStr) -> Command {
        let mut command = self.command(placement[rank], program);
        // They have no home in which to share a key file.
        command.env("INFINICCL_SECRET", format!("the job at port {port}"));
        with_torchrun_variables(command, placement, rank, (&format!("guest{}", placement[0]), port))
    }

    /// Sends `signal` to the program in `guest` whose [command](Self::command) is the process
    /// `command`, unless it has ended.
    pub fn signal(&self, guest: usize, command: Pid, signal: Signal) {
        let (command, signal) = (command.as_raw_nonzero(), signal.as_raw());
        self.shell(guest, &format!("read -r pid </run/pids/{command}; kill -{signal} $pid || :"));
    }

    /// Makes every packet between the guests get lost, by sending it to a link address of nobody's.
    pub fn cut_off(&self) {
        self.for_each_neighbour("replace", "lladdr 02:77:00:00:00:ff nud permanent");
    }

    /// Undoes [`Self::cut_off`].
    pub fn reconnect(&self) {
        self.for_each_neighbour("delete", "");
    }

    fn for_each_neighbour(&self, action: &str, arguments: &str) {
        for guest in 0..Self::COUNT {
            let line = |link| {
                let address = format!("10.77.{link}.{}", Self::COUNT - guest);
                format!("/usr/bin/ip neigh {action} {address} dev eth{link} {arguments}\n")
            };
            self.shell(guest, &String::from_iter((1..=self.machines.adapters).map(line)));
        }
    }
}
