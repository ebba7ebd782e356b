//! The state that one rank's threads share, and how the rank detects and records a failure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iccl_backend::{AsyncErrorSource, Backend, Service};
use iccl_core::{Error, ErrorDetail, ErrorKind, Op, Result, Settings, lock};
use iccl_device::Device;
use iccl_os::idle::poll;
use iccl_reduce::Kernels;

use crate::dispatch::call_log::CallLogs;
use crate::intra::{StreamBackend, VendorCcl};
use crate::poison::{FailureFlags, PoisonChecker};
use crate::replay::Replays;
use crate::setup::layout::Layout;
use crate::staging::Ring;
use crate::staging::shared_slots::SharedSlots;
use crate::unordered::MessageSlots;
use crate::watchdog::EventQueue;

/// After an error from a vendor library, how long to wait for another node to report the root
/// cause.
const REMOTE_CAUSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Rank {
    /// `None` on a CPU rank.
    pub device_state: Option<DeviceState>,
    /// The host backend, which moves host memory between the same ranks.
    pub host: Box<dyn Backend>,
    pub layout: Layout,
    pub flags: FailureFlags,
    /// `None` unless this rank is in an island.
    pub logs: Option<CallLogs>,
    pub settings: Settings,
    pub kernels: Kernels,
    /// The chunk size: how many bytes one call of the host backend carries each way in a staged
    /// collective.
    pub chunk: usize,
    /// The slots of large staged collectives, if all ranks can share them.
    pub shared_slots: Option<SharedSlots>,
    /// How many calls to the host backend the proxies have begun, and how many they have finished.
    pub host_calls_begun: AtomicU64,
    pub host_calls_finished: AtomicU64,
    pub error_sources: Mutex<Vec<Arc<dyn AsyncErrorSource>>>,
}

/// The resources of a rank that has a device.
pub(crate) struct DeviceState {
    pub device: Device,
    pub events: EventQueue,
    /// The backend of this rank's island, if it is in one.
    pub intra: Option<Arc<dyn StreamBackend>>,
    /// The same, if it is a vendor library. That also carries messages, and the tokens that confirm
    /// calls between nodes.
    pub library: Option<Arc<VendorCcl>>,
    pub collectives: Ring,
    /// The two halves of a batch of messages have rings of their own, which share their slots.
    pub sends: Ring,
    pub receives: Ring,
    pub message_slots: MessageSlots,
    pub checker: PoisonChecker,
    /// This is dropped after the checker, which waits for the host functions that use its words.
    pub replays: Replays,
}

impl Rank {
    #[inline]
    pub(crate) fn service(&self) -> &Service {
        self.host.service()
    }

    #[inline]
    pub(crate) fn number(&self) -> usize {
        self.service().rank()
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.service().topology().size()
    }

    /// The ranks of this rank's island. It is empty if there is none.
    #[inline]
    pub(crate) fn island(&self) -> &[usize] {
        self.layout.island(self.number())
    }

    #[inline]
    pub(crate) fn device_state(&self) -> Result<&DeviceState> {
        self.device_state.as_ref().ok_or_else(|| {
            ErrorDetail::Internal("a CPU rank was given device memory".into()).into()
        })
    }

    #[inline]
    pub(crate) fn intra(&self) -> Option<&dyn StreamBackend> {
        self.device_state.as_ref()?.intra.as_deref()
    }

    #[inline]
    pub(crate) fn library(&self) -> Option<&VendorCcl> {
        self.device_state.as_ref()?.library.as_deref()
    }

    #[inline]
    pub(crate) fn replays(&self) -> Option<&Replays> {
        self.device_state.as_ref().map(|device_state| &device_state.replays)
    }

    #[inline]
    pub(crate) fn is_remote(&self, peer: usize) -> bool {
        let topology = self.service().topology();
        topology.node_of(peer) != topology.node_of(self.number())
    }

    #[inline]
    pub(crate) fn island_spans_nodes(&self) -> bool {
        self.device_state.as_ref().is_some_and(|device_state| device_state.checker.has_tokens())
    }

    /// Whether collectives are compared in the call logs, which needs a single island on a single
    /// node. Otherwise a proxy compares them.
    #[inline]
    pub(crate) fn logs_collectives(&self) -> bool {
        self.layout.is_single_island() && self.service().topology().nodes().len() == 1
    }

    /// Returns the failure that some rank, or a device of this node, has detected.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.service().check()?;
        if self.flags.has_failed() { Err(self.find_cause()) } else { Ok(()) }
    }

    /// Finds out why a device poisoned a call before the host knew of a failure. The cause is a
    /// replay that differs, a kernel's error, or a report that is on its way from another rank.
    #[cold]
    fn find_cause(&self) -> Error {
        let poll_cause = |waited| {
            self.replays().map_or(Ok(()), |replays| replays.words.check())?;
            // A kernel's error is the cause only if it came first. A later one may be due to
            // poison.
            if self.flags.has_failed_by_error_word() {
                self.check_error_sources()?;
            }
            self.service().diagnose_device_failure(waited)
        };
        self.fail(poll(|waited| poll_cause(waited).err()))
    }

    fn check_error_sources(&self) -> Result<()> {
        lock(&self.error_sources).iter().try_for_each(|source| source.check())
    }

    /// Returns the communicator's failure, after also asking the vendor library for one.
    pub(crate) fn status(&self) -> Result<()> {
        self.service().status().and_then(|()| self.check_results())
    }

    /// Fails if a result that the streams have produced may be wrong. Unlike [`Self::status`], this
    /// ignores a peer that has died since.
    pub(crate) fn check_results(&self) -> Result<()> {
        self.check()?;
        let found = self
            .check_error_sources()
            .and_then(|()| self.intra().map_or(Ok(()), StreamBackend::status));
        // The flag is set before a kernel could read poison, so it has the earlier cause.
        found.map_err(|error| self.check().err().unwrap_or_else(|| self.fail(error)))
    }

    /// Fails the communicator, makes all later calls poison their outputs, and only then releases
    /// the streams that are waiting for the host.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::System {
            // A vendor library may be the first to notice a dead rank, but its error names no rank.
            let timeout =
                if self.island_spans_nodes() { REMOTE_CAUSE_TIMEOUT } else { Duration::ZERO };
            poll(|waited| {
                (self.service().diagnose_device_failure(waited).is_err() || waited >= timeout)
                    .then_some(())
            });
        }
        let failure = self.service().fail(error);
        if self.service().is_forked_child() {
            return failure;
        }
        self.flags.fail();
        if let Some(slots) = &self.shared_slots {
            slots.cancel();
        }
        if let Some(device_state) = &self.device_state {
            device_state.collectives.release();
            device_state.sends.release();
            device_state.receives.release();
            if let Some(intra) = &device_state.intra {
                intra.release();
            }
        }
        failure
    }

    /// Runs a proxy's job, unless the communicator has failed. A job has no caller, so its error
    /// fails the communicator. The failure flag alone does not skip the job, since the job's
    /// comparison of calls may be what finds the cause.
    pub(crate) fn run_job(&self, job: impl FnOnce() -> Result<()>) {
        let outcome =
            catch_unwind(AssertUnwindSafe(|| self.service().check().and_then(|()| job())));
        let panicked = |_| Err(ErrorDetail::Internal("a proxy thread panicked".into()).into());
        if let Err(error) = outcome.unwrap_or_else(panicked) {
            self.fail(error);
        }
    }

    /// Runs a proxy's call to the host backend. The call has its own deadline, so it is counted for
    /// the watchdog, which does not time it.
    pub(crate) fn on_host<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.host_calls_begun.fetch_add(1, Relaxed);
        let outcome = call();
        self.host_calls_finished.fetch_add(1, Relaxed);
        outcome
    }

    /// Runs a proxy's `op` on the host backend.
    ///
    /// # Safety
    ///
    /// The buffers of `op` are in host memory, and meet the requirements of [`Backend::run`].
    pub(crate) unsafe fn exchange(&self, op: Op) -> Result<()> {
        // SAFETY: the caller keeps the host buffers of `op` valid until this returns.
        self.on_host(|| unsafe { self.host.run(&[op]) }).map(drop)
    }
}
