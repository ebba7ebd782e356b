//! Asks libfabric which providers can do what we need, and describes them.

use std::ffi::CStr;
use std::net::IpAddr;
use std::ptr::{self, NonNull};
use std::{iter, slice};

use iccl_core::Result;
use iccl_core::settings::Env;
use iccl_core::transport::LocalInfo;
use iccl_os::process;

use super::library::{Library, check, error, release, text};
use super::sockets;
use super::sys::*;

/// The providers that only wrap the kernel's sockets or shared memory.
const SOFTWARE: [&str; 6] = ["net", "shm", "sm2", "sockets", "tcp", "udp"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// One thread at a time sends and receives.
    Messages,
    /// Any threads read, write and update remote memory.
    Rma,
}

/// An owned list of `fi_info`.
pub(super) struct Info(NonNull<fi_info>);

// SAFETY: it is plain heap memory, which belongs to no thread.
unsafe impl Send for Info {}
// SAFETY: it is written only before it is shared.
unsafe impl Sync for Info {}

impl Info {
    /// Copies the one entry `original`, or allocates a blank entry if that is null.
    ///
    /// # Safety
    ///
    /// `original` is null or from libfabric.
    pub(super) unsafe fn copy(original: *const fi_info) -> Result<Self> {
        // SAFETY: `fi_dupinfo` accepts null, and any `fi_info` that libfabric has allocated.
        let copy = unsafe { (Library::get()?.dupinfo)(original) };
        NonNull::new(copy).map(Self).ok_or_else(|| error("fi_dupinfo", libc::ENOMEM))
    }

    pub(super) fn get(&self) -> *mut fi_info {
        self.0.as_ptr()
    }

    /// The capabilities that we need, and the modes that we can support.
    fn hints(purpose: Purpose, local_info: &LocalInfo, name: Option<&CStr>) -> Result<Self> {
        // A rank's atomics on its own part of a window also go through the provider.
        let is_local = local_info.serves_local_peers || purpose == Purpose::Rma;
        // SAFETY: a blank `fi_info` comes with all its attributes, and only we have it.
        // `fi_freeinfo` frees the copy of the name.
        unsafe {
            let hints = Self::copy(ptr::null())?;
            let info = &mut *hints.get();
            let domain = &mut *info.domain_attr;
            info.caps = if is_local { FI_LOCAL_COMM } else { 0 };
            info.caps |= if local_info.spans_nodes { FI_REMOTE_COMM } else { 0 };
            if let Some(name) = name {
                (*info.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            }
            info.mode = FI_CONTEXT | FI_CONTEXT2;
            (*info.ep_attr).r#type = FI_EP_RDM;
            domain.resource_mgmt = FI_RM_ENABLED;
            // With `FI_MR_LOCAL`, a provider leaves registration to us and needs no cache for it.
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            match purpose {
                Purpose::Messages => {
                    info.caps |= FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ;
                    domain.threading = FI_THREAD_DOMAIN;
                    domain.data_progress = FI_PROGRESS_MANUAL;
                }
                Purpose::Rma => {
                    info.caps |= FI_RMA | FI_ATOMIC;
                    (*info.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
                    domain.threading = FI_THREAD_SAFE;
                }
            }
            Ok(hints)
        }
    }

    /// All providers that match these hints, in libfabric's order of preference.
    fn matches(&self) -> Result<Vec<Provider>> {
        let (library, mut first) = (Library::get()?, ptr::null_mut());
        // SAFETY: the hints are valid, and a node and a service may be null.
        let ask = || unsafe {
            (library.getinfo)(
                library.version,
                ptr::null(),
                ptr::null(),
                0,
                self.get(),
                &raw mut first,
            )
        };
        // The first call loads the providers that are libraries of their own.
        let ask = || process::keeping_signal_handlers(|| process::without_signals(ask));
        let code = library.with_parameters(ask);
        if code != -FI_ENODATA {
            check("fi_getinfo", code)?;
        }
        let list = NonNull::new(first).filter(|_| code == 0).map(Self);
        // SAFETY: the entries are libfabric's, and last as long as `list`.
        unsafe {
            let next = |info: &NonNull<fi_info>| NonNull::new(info.as_ref().next);
            let entries = iter::successors(list.as_ref().map(|list| list.0), next);
            entries.map(|info| Self::copy(info.as_ptr()).map(Provider::new)).collect()
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        if let Ok(library) = Library::get() {
            // SAFETY: libfabric allocated the list, and this is its only owner.
            unsafe { (library.freeinfo)(self.get()) };
        }
    }
}

/// One provider on one of its NICs, with its limits and requirements.
pub(crate) struct Provider {
    pub(super) info: Info,
    /// Such as `verbs;ofi_rxm`.
    pub name: String,
    pub device: String,
    pub is_software: bool,
    /// The size of the largest transfer.
    pub max_message_bytes: usize,
    /// The size of the largest message that may arrive before its receive is posted. `ofi_rxm`
    /// fetches a message that exceeds its own buffers only then, and crashes if the connection has
    /// closed meanwhile.
    pub max_unexpected_bytes: usize,
    /// How many transmit operations an endpoint accepts at once.
    pub depth: usize,
    pub max_endpoints: usize,
    pub(super) shares_transmit_contexts: bool,
    /// Before 1.18, `tcp` cancels a half-received read twice, and `ofi_rxm` follows a null pointer.
    pub(super) crashes_if_closed_mid_read: bool,
    pub(super) mr_mode: std::ffi::c_int,
    pub(super) key_bytes: usize,
    pub(super) ip: Option<IpAddr>,
    address_format: u32,
}

impl Provider {
    fn new(info: Info) -> Self {
        // SAFETY: an answer of `fi_getinfo` has all its attributes, and an address of that length.
        unsafe {
            let fields = &*info.get();
            let domain = &*fields.domain_attr;
            let is_ip =
                [FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6].contains(&fields.addr_format);
            let address = (is_ip && !fields.src_addr.is_null())
                .then(|| slice::from_raw_parts(fields.src_addr.cast(), fields.src_addrlen));
            let name = text((*fields.fabric_attr).prov_name);
            let (max_message_bytes, is_rxm_on_tcp) =
                ((*fields.ep_attr).max_msg_size, name == "tcp;ofi_rxm");
            let buffered = name.ends_with(";ofi_rxm").then(rxm_buffer_bytes);
            Self {
                is_software: name.split(';').next().is_some_and(|core| SOFTWARE.contains(&core)),
                crashes_if_closed_mid_read: is_rxm_on_tcp
                    && Library::get().is_ok_and(|it| it.version < release(1, 18)),
                name,
                device: text(domain.name),
                max_message_bytes,
                max_unexpected_bytes: max_message_bytes.min(buffered.unwrap_or(max_message_bytes)),
                depth: (*fields.tx_attr).size.max(1),
                max_endpoints: if domain.ep_cnt == 0 { usize::MAX } else { domain.ep_cnt },
                shares_transmit_contexts: domain.max_ep_stx_ctx > 0,
                mr_mode: domain.mr_mode,
                key_bytes: domain.mr_key_size,
                ip: address.and_then(sockets::address_in).map(|it| it.ip()),
                address_format: fields.addr_format,
                info,
            }
        }
    }

    /// Every adapter and address of the providers for `purpose` that `FI_PROVIDER` allows, or only
    /// of the one with this `name`.
    pub(super) fn list(
        purpose: Purpose,
        local_info: &LocalInfo,
        name: Option<&CStr>,
    ) -> Result<Vec<Self>> {
        Info::hints(purpose, local_info, name)?.matches()
    }

    /// The provider and its address format. Ranks can communicate only if these are equal.
    pub(crate) fn provider_name(&self) -> String {
        match self.ip {
            Some(IpAddr::V4(_)) => format!("{} on IPv4", self.name),
            Some(IpAddr::V6(_)) => format!("{} on IPv6", self.name),
            None => format!("{} with address format {}", self.name, self.address_format),
        }
    }
}

/// The size of `ofi_rxm`'s own buffers. No attribute reports it: `inject_size` is as low as the
/// hints allow.
fn rxm_buffer_bytes() -> usize {
    let setting = Env::process().get("FI_OFI_RXM_BUFFER_SIZE").and_then(|it| it.parse().ok());
    setting.unwrap_or(16 << 10)
}
