//! Sets up a communicator's devices, and everything that calls on them need.
//!
//! Nothing is created on first use, because allocating, pinning and loading may wait for all
//! streams, and by then a stream may be waiting for a peer.

pub(crate) mod layout;
mod library;
mod preview;
mod selection;
mod vendor;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use iccl_backend::{Backend, Service};
use iccl_ccl::CclLibrary;
use iccl_core::settings::{DevicePath, name_of};
use iccl_core::{ErrorDetail, Result, Settings, check_agreement};
use iccl_device::{Device, DeviceGuard, ReduceKernel};
use iccl_reduce::Kernels;

pub use self::library::vendor_library;
pub use self::preview::preview;
pub use self::selection::DeviceSelection;
use crate::backend::HeteroBackend;
use crate::dispatch::call_log::CallLogs;
use crate::intra::{Comms, Ipc, StreamBackend, VendorCcl};
use crate::poison::{FailureFlags, PoisonChecker};
use crate::rank::{DeviceState, Rank};
use crate::replay::{ReplayWords, Replays};
use crate::setup::layout::{DeviceInfo, Layout, LayoutInputs, Mode};
use crate::staging::Ring;
use crate::staging::shared_slots::{MAX_HOST_CALL_BYTES, SharedSlots};
use crate::unordered::MessageSlots;

/// The chunk size of staged messages. A ring holds eight chunks, so messages pin 8 MiB.
pub(crate) const MESSAGE_CHUNK: usize = 1 << 20;

/// The chunk size of a communicator that stages no collective. Its ring is still whole pages.
const UNUSED_CHUNK: usize = 8 << 10;

/// The chunk size of staged collectives that have no shared slots, which pin 16 to 48 MiB. A chunk
/// may have a piece for each rank, so it grows with their number.
pub(crate) fn chunk_for(size: usize) -> usize {
    (size * (256 << 10)).clamp(2 << 20, 6 << 20)
}

/// The same for the ranks of `service`. Each round waits out the latency between their nodes, so on a
/// long path a chunk grows to 16 MiB.
fn chunk_on(service: &Service) -> usize {
    let in_flight = service.network_path().map_or(0, |path| path.credits().bytes());
    chunk_for(service.topology().size()).max(in_flight.min(16 << 20))
}

/// Returns the backend for the ranks of `host`, and this rank's device. If no rank has a device,
/// the backend is `host` itself.
pub fn init(
    host: Box<dyn Backend>,
    selection: DeviceSelection,
    settings: &Settings,
) -> Result<(Box<dyn Backend>, Option<Device>)> {
    let service = host.service();
    let device = selection.open_device(service).map_err(|error| service.fail(error))?;
    Ok((
        create_backend(
            host,
            Inherited { device, comms: None, is_oversubscribed: false },
            settings,
        )?,
        device,
    ))
}

pub(crate) fn split(parent: &Rank, members: &[usize]) -> Result<Option<Box<dyn Backend>>> {
    let part = parent.host.split(members)?;
    let device = parent.device_state.as_ref().map(|device_state| device_state.device);
    let can_split = parent.layout.can_split
        && !parent.service().all_gather(u8::from(shares_abort_flag()))?.contains(&1);
    let library = parent.library().filter(|_| can_split);
    let mut comms = None;
    if let Some((library, device)) = library.zip(device) {
        comms = vendor::split(
            parent.service(),
            device,
            &library.comms,
            members,
            parent.service().timeout(),
        )
        .map_err(|error| parent.fail(error))?;
    }
    part.map(|host| {
        create_backend(host, Inherited { comms, ..Inherited::of(parent) }, &parent.settings)
    })
    .transpose()
}

/// Whether split communicators would share their parent's abort flag. Aborting one would then
/// corrupt the calls of the others, whose poison checks know of no failure. NCCL copies its
/// configuration files into the environment when it starts, so this is not read any earlier.
fn shares_abort_flag() -> bool {
    std::env::vars_os().any(|(name, value)| {
        name.as_encoded_bytes().ends_with(b"CCL_COMM_SPLIT_SHARE_RESOURCES") && value != "0"
    })
}

pub(crate) fn child(parent: &Rank, service: Service) -> Result<Box<dyn Backend>> {
    create_backend(parent.host.child(service)?, Inherited::of(parent), &parent.settings)
}

/// What a rank carries over into a new communicator.
struct Inherited {
    device: Option<Device>,
    /// Its part of the vendor library's split. During set-up, this also takes the communicators
    /// that are created, so that an error can abort them.
    comms: Option<Comms>,
    /// Whether another rank of its process shares its device, in this communicator or a parent.
    is_oversubscribed: bool,
}

impl Inherited {
    fn of(parent: &Rank) -> Self {
        let device = parent.device_state.as_ref().map(|device_state| device_state.device);
        Self {
            device,
            comms: None,
            is_oversubscribed: parent.layout.oversubscribed[parent.number()],
        }
    }
}

fn create_backend(
    host: Box<dyn Backend>,
    mut inherited: Inherited,
    settings: &Settings,
) -> Result<Box<dyn Backend>> {
    let service = host.service();
    let size = service.topology().size();
    if (0..size).all(|rank| service.vendor(rank).is_none()) {
        return Ok(host);
    }
    let built = (|| {
        let flags = FailureFlags::new(service)?;
        let resources = create_resources(service, &mut inherited, &flags, settings)?;
        let logs = logs(service, &resources.layout)?;
        // No rank may start calls while another can still fail its set-up.
        service.all_gather(0_u8).map(|_| (logs, flags, resources))
    })();
    let (logs, flags, Resources { layout, chunk, shared_slots, device_state }) =
        built.map_err(|error| {
            let failure = service.fail(error);
            // Their destructors could wait for ranks that will never call theirs.
            if let Some(comms) = &inherited.comms {
                comms.abort();
            }
            failure
        })?;
    let name = inherited.device.map_or("cpu".into(), |it| it.to_string());
    tracing::info!(rank = service.rank(), device = %name, "device path: {}", layout.description);
    let (kernels, settings) = (Kernels::detect(settings.simd), settings.clone());
    Ok(Box::new(HeteroBackend::new(Rank {
        device_state,
        host,
        layout,
        flags,
        logs,
        settings,
        kernels,
        chunk,
        shared_slots,
        host_calls_begun: Default::default(),
        host_calls_finished: Default::default(),
        error_sources: Default::default(),
    })?))
}

/// The fields of [`Rank`] that depend on the layout.
struct Resources {
    layout: Layout,
    chunk: usize,
    shared_slots: Option<SharedSlots>,
    device_state: Option<DeviceState>,
}

/// Agrees on the layout with all ranks, and creates this rank's resources.
fn create_resources(
    service: &Service,
    inherited: &mut Inherited,
    flags: &FailureFlags,
    settings: &Settings,
) -> Result<Resources> {
    if !service.allows_threads() {
        let rule = "devices need a helper thread to call MPI; initialise it with MPI_THREAD_MULTIPLE, or set INFINICCL_DEVICE=cpu";
        return Err(ErrorDetail::Usage(rule.into()).into());
    }
    let device = inherited.device;
    let current = device.map(Device::enter).transpose()?;
    let library = device.map_or(Ok(None), |it| selection::library(it, &settings.device))?;
    let info = current.as_ref().map_or(Ok(DeviceInfo::zeroed()), |it| {
        selection::device_info(it, library, &settings.device)
    })?;
    let inputs = gather_inputs(
        service,
        DeviceInfo { is_oversubscribed: inherited.is_oversubscribed.into(), ..info },
        settings,
    )?;
    let mut layout = inputs.layout()?;

    let mut library_backend = None;
    let intra: Option<Arc<dyn StreamBackend>> = match (layout.mode, &current) {
        (Mode::Ipc, Some(current)) => {
            match all_succeeded(service, Ipc::connect(service, current)?)? {
                Ok(ipc) => Some(Arc::new(ipc)),
                Err(why) if inputs.path.is_some() => {
                    return Err(ErrorDetail::Unsupported(format!(
                        "CUDA IPC is not available: {why}"
                    ))
                    .into());
                }
                Err(why) => {
                    layout = inputs.staged(&format!("CUDA IPC is not available: {why}"));
                    None
                }
            }
        }
        (Mode::Vendor | Mode::Islands, _) => {
            let own = current.as_ref().zip(library);
            library_backend =
                join_island(service, &layout, &inputs.devices, own, &mut inherited.comms)?
                    .map(Arc::new);
            library_backend.clone().map(|library| library as _)
        }
        _ => None,
    };
    if let Some(library) =
        library.filter(|_| !layout.island(service.rank()).is_empty() && layout.mode != Mode::Ipc)
    {
        layout.description += &format!("; this rank has {}", library.name());
    }

    let message_slots = MessageSlots::new(service)?;
    let replay_words = ReplayWords::new(service, &layout)?;
    let shared_slots = shared_slots(service, &layout, current.as_ref())?;
    let chunk = if shared_slots.is_some() {
        MAX_HOST_CALL_BYTES
    } else if layout.is_single_island() && intra.as_ref().is_some_and(|it| it.supports_all()) {
        UNUSED_CHUNK
    } else {
        chunk_on(service)
    };
    let Some(current) = current else {
        return Ok(Resources { layout, chunk, shared_slots, device_state: None });
    };
    let why_blocking = if !settings.device.stream_waits {
        Some("INFINICCL_STREAM_WAITS is off")
    } else if info.has_stream_waits == 0 {
        Some("the runtime has no stream waits on memory")
    } else if layout.oversubscribed[service.rank()] {
        Some("ranks share a process and a device")
    } else {
        None
    };
    if let Some(why) = why_blocking {
        layout.description += &format!("; staged calls block their caller, since {why}");
    }
    let collectives = Ring::new(&current, chunk, why_blocking.is_none())?;
    let sends = Ring::new(&current, MESSAGE_CHUNK, why_blocking.is_none())?;
    let receives = sends.with_same_slots(&current)?;
    let node_of = |rank| service.topology().node_of(rank);
    let island = layout.island(service.rank());
    let spans_nodes = island.iter().any(|&peer| node_of(peer) != node_of(service.rank()));
    let holds_on_integers = settings.device.on_unreported_error.is_some();
    let checker = PoisonChecker::new(&current, flags, spans_nodes, holds_on_integers)?;
    if checker.blocks() {
        layout.description +=
            "; all calls block their caller, since the runtime has no host functions";
    }
    let device_state = DeviceState {
        device: current.device(),
        events: Default::default(),
        replays: Replays::new(&current, replay_words, &checker)?,
        checker,
        intra,
        library: library_backend,
        collectives,
        sends,
        receives,
        message_slots,
    };
    Ok(Resources { layout, chunk, shared_slots, device_state: Some(device_state) })
}

/// Creates [`Rank::logs`]. Every rank calls this.
fn logs(service: &Service, layout: &Layout) -> Result<Option<CallLogs>> {
    if layout.islands.is_empty() {
        return Ok(None);
    }
    let is_member = |rank: &usize| !layout.island(*rank).is_empty();
    let members = service.topology().local_peers(service.rank()).iter().copied().filter(is_member);
    let logs = CallLogs::new(service, members.collect(), layout.mode != Mode::Ipc)?;
    Ok(is_member(&service.rank()).then_some(logs))
}

/// Creates [`Rank::shared_slots`] if every device can pin them. Every rank calls this.
fn shared_slots(
    service: &Service,
    layout: &Layout,
    current: Option<&DeviceGuard>,
) -> Result<Option<SharedSlots>> {
    if layout.mode != Mode::Staged || !SharedSlots::suit(service) {
        return Ok(None);
    }
    let slots = all_succeeded(service, SharedSlots::connect(service, current)?)?;
    Ok(slots.inspect_err(|why| tracing::debug!("the slots are not shared: {why}")).ok())
}

/// A rank's device, with the settings on which all ranks must agree.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SetupInfo {
    info: DeviceInfo,
    /// An index into `DevicePath::NAMES`.
    path: u64,
    reproducible: u64,
}

/// Exchanges device information, and fails if the ranks' settings disagree.
fn gather_inputs<'a>(
    service: &'a Service,
    info: DeviceInfo,
    settings: &Settings,
) -> Result<LayoutInputs<'a>> {
    let (path, reproducible) = (settings.device.path, settings.device.reproducible);
    let word = DevicePath::NAMES.iter().position(|it| it.1 == path).unwrap_or(0);
    let all = service.all_gather(SetupInfo {
        info,
        path: word as u64,
        reproducible: reproducible.into(),
    })?;
    let path_of = |it: &SetupInfo| {
        name_of(DevicePath::NAMES.get(it.path as usize).and_then(|it| it.1), DevicePath::NAMES)
    };
    check_agreement("INFINICCL_DEVICE_PATH", all.iter().map(path_of))?;
    check_agreement("INFINICCL_REPRODUCIBLE", all.iter().map(|it| it.reproducible))?;
    let vendors = (0..all.len()).map(|rank| service.vendor(rank)).collect();
    let devices = all.iter().map(|it| it.info).collect();
    Ok(LayoutInputs { topology: service.topology(), vendors, devices, path, reproducible })
}

/// Joins this rank's island, if it has one. Every rank calls this.
fn join_island(
    service: &Service,
    layout: &Layout,
    devices: &[DeviceInfo],
    own: Option<(&DeviceGuard, &'static CclLibrary)>,
    comms: &mut Option<Comms>,
) -> Result<Option<VendorCcl>> {
    let island = layout.island(service.rank());
    let own = own.filter(|_| !island.is_empty());
    let reduce_kernel = match own.filter(|_| layout.is_single_island()) {
        Some((current, _)) => all_succeeded(service, ReduceKernel::load(current))?
            .inspect_err(|why| {
                tracing::debug!("reductions that the library lacks are staged: {why}")
            })
            .ok(),
        None => None,
    };
    let member =
        own.map(|(current, library)| vendor::Member { island, device: current.device(), library });
    if comms.is_none() {
        *comms = vendor::join(service, devices, member, service.timeout())?;
    }
    let Some(((current, _), comms)) = own.zip(comms.clone()) else { return Ok(None) };
    let (topology, chunk) = (service.topology(), chunk_on(service));
    VendorCcl::new(current, comms, layout, topology, service.rank(), reduce_kernel, chunk).map(Some)
}

/// Returns `mine` if every rank has succeeded, or else the reason why one has not.
fn all_succeeded<T>(service: &Service, mine: Result<T>) -> Result<Result<T, String>> {
    let failed =
        service.all_gather(u8::from(mine.is_err()))?.iter().position(|&failed| failed != 0);
    Ok(match (mine, failed) {
        (Err(error), _) => Err(error.to_string()),
        (Ok(_), Some(rank)) => Err(format!("it failed on rank {rank}")),
        (Ok(mine), None) => Ok(mine),
    })
}
