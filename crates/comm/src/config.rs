//! Options for a new communicator, and how it is put together.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use iccl_backend::{BackendProvider, Service};
use iccl_bootstrap::culprit::report_start;
use iccl_bootstrap::{Bootstrap, Interrupt, Key, Rendezvous};
use iccl_core::clock::Deadline;
use iccl_core::settings::DeviceChoice;
use iccl_core::transport::TransportProvider;
use iccl_core::{
    Context, Error, ErrorDetail, ErrorKind, MAX_RANKS, Result, Settings, check_timeout, lock,
};
use iccl_hetero::DeviceSelection;
use iccl_native::inspect::Registration;

use crate::memory::MemoryResolver;
use crate::trace::{Trace, Traced};
use crate::validate::no_such_rank;
use crate::{Communicator, Device, Member, MemberHandle, UniqueId, process_info, providers};

/// Options for a new [`Communicator`]. An option that is set here overrides the corresponding
/// `INFINICCL_*` environment variable.
///
/// ```
/// let world = comm::Config::new().timeout(std::time::Duration::from_secs(30)).world()?;
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias("ncclConfig_t", "MPI_Info"))]
#[derive(Clone, Debug, Default)]
pub struct Config {
    timeout: Option<Duration>,
    choice: Option<DeviceChoice>,
    index: Option<usize>,
    reproducible: Option<bool>,
    on_unreported_error: Option<fn(&Error)>,
    pub(crate) orders_host_memory: bool,
    backend: Option<Arc<dyn BackendProvider>>,
}

impl Config {
    /// Returns a configuration in which no option is set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how long joining, or a call, may wait without progress before it fails. The timeout
    /// must not be zero.
    ///
    /// The default is `INFINICCL_TIMEOUT`, or else 600 seconds. [`Duration::MAX`] turns it off.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets this rank's device. With [`Device::CPU`], the rank uses no accelerator.
    ///
    /// The default is `INFINICCL_DEVICE`, or else a device of whichever vendor this build finds.
    /// [`Self::device_index`] explains which of that vendor's devices is used.
    #[must_use]
    pub fn device(mut self, device: Device) -> Self {
        self.choice = Some(device.vendor().map_or(DeviceChoice::Cpu, DeviceChoice::Of));
        self.index = device.index();
        self
    }

    /// Sets which of its vendor's devices this rank uses. This has no effect on a rank that has no
    /// accelerator.
    ///
    /// By default, the ranks of a host are assigned its devices round-robin, and a rank that joins
    /// with a [`UniqueId`] or as a [`Member`] uses its thread's current device.
    #[must_use]
    pub fn device_index(mut self, index: usize) -> Self {
        self.index = Some(index);
        self
    }

    /// Records this thread's current device as the default, for a rank that joins later or on
    /// another thread.
    ///
    /// # Errors
    ///
    /// Fails if an `INFINICCL_*` variable is malformed.
    pub fn current_device(self) -> Result<Self> {
        Ok(Self {
            index: DeviceSelection::new(&self.settings()?.device).or_current().index(),
            ..self
        })
    }

    /// Sets whether reductions on devices are deterministic, with results that are bitwise
    /// identical to those on CPUs. Vendors' libraries are then used only to move data. Every rank
    /// must pass the same value.
    ///
    /// The default is `INFINICCL_REPRODUCIBLE`, or else `false`.
    #[doc(alias = "deterministic")]
    #[must_use]
    pub fn reproducible(mut self, reproducible: bool) -> Self {
        self.reproducible = Some(reproducible);
        self
    }

    /// Keeps a program from reading the integer outputs of a failed call, which cannot be marked
    /// with NaN. A stream that has poisoned such outputs waits until the caller confirms, with
    /// [`Communicator::abort`], that the program has received the error. If that takes five
    /// seconds, `end_process` is called.
    #[doc(hidden)]
    #[must_use]
    pub fn hold_poisoned_integers(mut self, end_process: fn(&Error)) -> Self {
        self.on_unreported_error = Some(end_process);
        self
    }

    /// Makes a call on host memory wait for its stream first, if it has one. NCCL's clients may pass
    /// pinned memory that the stream is still writing.
    #[doc(hidden)]
    #[must_use]
    pub fn order_host_memory(mut self) -> Self {
        self.orders_host_memory = true;
        self
    }

    /// Uses a backend from outside this workspace, in place of the one that `INFINICCL_BACKEND`
    /// names. Every rank passes the same.
    #[doc(hidden)]
    #[must_use]
    pub fn backend(mut self, provider: Arc<dyn BackendProvider>) -> Self {
        self.backend = Some(provider);
        self
    }

    /// Does what [`Communicator::world`] does, with these options.
    pub fn world(&self) -> Result<Communicator> {
        let settings = self.settings()?;
        let launch = process_info::detect_launch()?;
        let _start_up = Registration::start_up(launch.rank, launch.size)?;
        let joined = if let Some(broker) = launch.broker()? {
            self.world_through(&broker, &settings)
        } else {
            let selection = DeviceSelection::new(&settings.device);
            providers::select(Some(&launch), &settings, Some(&selection)).and_then(|provider| {
                let bootstrap = launch.bootstrap(&Deadline::after(settings.timeout))?;
                self.assemble(bootstrap, &settings, provider, selection)
            })
        };
        let joined = joined.inspect_err(|error| report_start(error, launch.rank, launch.size));
        iccl_os::process::note_world(joined.is_err());
        joined.map_err(|it| launch.explain(it))
    }

    /// Does what [`Communicator::join`] does, with these options.
    #[doc(alias = "ncclCommInitRankConfig")]
    pub fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        self.join_at(&id.0.rendezvous(), rank, size)
    }

    /// Does what [`Self::join`] does, for ranks that have found each other through PyTorch's store.
    #[doc(hidden)]
    pub fn join_at(
        &self,
        rendezvous: &Rendezvous,
        rank: usize,
        size: usize,
    ) -> Result<Communicator> {
        check_size(size)?;
        if rank >= size {
            return Err(no_such_rank("rank", rank, size));
        }
        process_info::record_join(rank);
        let settings = self.settings()?;
        let _start_up = Registration::start_up(rank, size)?;
        let selection = DeviceSelection::new(&settings.device).or_current();
        let joined = providers::select(None, &settings, Some(&selection)).and_then(|provider| {
            let bootstrap = rendezvous.join(rank, size, &Deadline::after(settings.timeout))?;
            self.assemble(bootstrap, &settings, provider, selection)
        });
        joined.inspect_err(|error| report_start(error, rank, size))
    }

    /// Does what [`Member::connect`] does, with these options.
    pub fn connect(
        &self,
        member: &Member,
        handles: &[MemberHandle],
        epoch: u64,
    ) -> Result<Communicator> {
        self.connect_interruptibly(member, handles, epoch, &|| Ok(()))
    }

    /// Does what [`Self::connect`] does, but stops waiting for members once `interrupt` fails.
    #[doc(hidden)]
    pub fn connect_interruptibly(
        &self,
        member: &Member,
        handles: &[MemberHandle],
        epoch: u64,
        interrupt: Interrupt<'_>,
    ) -> Result<Communicator> {
        let handles = Vec::from_iter(handles.iter().map(|handle| handle.0));
        let (rank, settings) = (member.0.rank_in(&handles)?, self.settings()?);
        process_info::record_join(rank);
        let selection = DeviceSelection::new(&settings.device).or_current();
        self.connect_as(member, &handles, epoch, &settings, selection, interrupt)
            .inspect_err(|error| report_start(error, rank, handles.len()))
    }

    /// Connects `member` with these `settings`, in place of this configuration's.
    pub(crate) fn connect_as(
        &self,
        member: &Member,
        handles: &[iccl_bootstrap::MemberHandle],
        epoch: u64,
        settings: &Settings,
        selection: DeviceSelection,
        interrupt: Interrupt<'_>,
    ) -> Result<Communicator> {
        let _start_up = Registration::start_up(member.0.rank_in(handles)?, handles.len())?;
        let provider = providers::select(None, settings, Some(&selection))?;
        let deadline = Deadline::after(settings.timeout);
        let bootstrap = member.0.join(handles, epoch, &deadline, interrupt)?;
        self.assemble(bootstrap, settings, provider, selection)
    }

    /// Does what [`Communicator::threads`] does, with these options.
    pub fn threads(&self, size: usize) -> Result<Vec<Communicator>> {
        check_size(size)?;
        let (settings, rendezvous) = (&self.settings()?, Rendezvous::on_this_node(Key::random()?));
        providers::check(settings)?;
        let errors = Mutex::new(Vec::new());
        let record = |error: &Error| lock(&errors).push(error.clone());
        let joined = thread::scope(|scope| {
            let joining = (0..size).map(|rank| {
                let join = move || {
                    process_info::record_join(rank);
                    let selection = DeviceSelection::new(&settings.device);
                    rendezvous
                        .join(rank, size, &Deadline::after(settings.timeout))
                        .and_then(|bootstrap| {
                            let provider = providers::select(None, settings, Some(&selection))?;
                            self.assemble(bootstrap, settings, provider, selection)
                        })
                        .inspect_err(record)
                };
                thread::Builder::new()
                    .name("iccl-join".into())
                    .spawn_scoped(scope, join)
                    .context("start a thread")
            });
            let joining: Vec<_> = joining.collect::<Result<_>>().inspect_err(record)?;
            let panicked =
                |_| Err(ErrorDetail::Internal("a rank panicked while joining".into()).into());
            joining
                .into_iter()
                .map(|rank| rank.join().unwrap_or_else(panicked))
                .collect::<Result<_>>()
        });
        // A thread is lost or late only because it had an error of its own. Report that error, even
        // if it was recorded after those that it caused.
        let is_secondary =
            |error: &Error| matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout);
        joined.map_err(|error| lock(&errors).drain(..).min_by_key(is_secondary).unwrap_or(error))
    }

    /// Builds the backend of a rank that has completed its bootstrap.
    fn assemble(
        &self,
        bootstrap: Bootstrap<'_>,
        settings: &Settings,
        provider: Option<Arc<dyn TransportProvider>>,
        selection: DeviceSelection,
    ) -> Result<Communicator> {
        let service = Service::connect(bootstrap, settings, provider, selection.vendor())?;
        let host = match &self.backend {
            Some(backend) => Arc::clone(backend).connect(service)?,
            None => providers::host_backend(service, settings)?,
        };
        let (mut backend, device) = iccl_hetero::init(host, selection, settings)?;
        if let Some(path) = &settings.trace {
            let trace = Trace::open(path, settings.trace_limit, backend.service())?;
            backend = Traced::wrap(backend, trace);
        }
        let resolver = MemoryResolver { device, pointers: settings.device.pointers };
        Ok(Communicator::new(backend, resolver, Arc::new(self.clone())))
    }

    fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::from_env()?;
        if let Some(timeout) = self.timeout {
            settings.timeout = check_timeout(timeout)?;
        }
        let device = &mut settings.device;
        device.choice = self.choice.unwrap_or(device.choice);
        device.index = self.index.or(device.index);
        device.reproducible = self.reproducible.unwrap_or(device.reproducible);
        device.on_unreported_error = self.on_unreported_error;
        Ok(settings)
    }
}

fn check_size(size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(ErrorDetail::argument(
            "size",
            format!("is {size}, but must be 1 to {MAX_RANKS}"),
        ));
    }
    Ok(())
}
