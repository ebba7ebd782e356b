//! An open provider: its address vector, its registered memory and its shared transmit contexts.

use std::collections::HashMap;
use std::ffi::c_void;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use iccl_core::rma::RemoteAddr;
use iccl_core::{Result, lock};
use iccl_os::random;

use super::fid::Fid;
use super::library::{Library, check, error, require_fn};
use super::provider::Provider;
use super::sockets;
use super::sys::*;

/// An endpoint's address, padded with zeros.
pub(crate) type Name = [u8; 96];

/// A peer's `fi_addr_t`: the handle of a [`Name`] in the address vector of a [`Domain`].
#[derive(Clone, Copy)]
pub(crate) struct Peer(pub(super) u64);

/// What the memory of a payload is registered for. Each includes the one before.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Access {
    /// Peers read from it. It may be read-only.
    Source,
    /// This rank also reads into it.
    SourceAndSink,
}

/// The flag with which `ofi_rxm` keeps its own buffers out of the registration cache of `verbs`. It
/// is one of the provider-specific bits, and is the same from 1.9 to 2.6.
///
/// That cache learns of unmapped memory by patching libc. It misses a direct system call and a hole
/// in a file, and would then use pages that the program no longer has. It also keeps a key valid
/// after its region has been closed.
const VERBS_NO_CACHE: u64 = 1 << 60;

// The fields are closed in this order.
pub(crate) struct Domain {
    /// The socket address of each peer, if the provider runs on sockets.
    sockets: Mutex<HashMap<u64, SocketAddr>>,
    transmit_contexts: Mutex<TransmitContexts>,
    pub(super) addresses: Fid<fid_av>,
    pub(super) domain: Fid<fid_domain>,
    pub(super) fabric: Fid<fid_fabric>,
    pub provider: Provider,
}

struct TransmitContexts {
    open: Vec<Arc<Fid<fid_stx>>>,
    max: usize,
}

/// A memory region, which stays registered until this is dropped.
pub(crate) struct Registration {
    region: Fid<fid_mr>,
    base: u64,
}

impl Domain {
    /// Opens `provider` for `size` ranks, with at most `max_shared` shared transmit contexts.
    pub(crate) fn open(provider: Provider, size: usize, max_shared: usize) -> Result<Arc<Self>> {
        let (library, info) = (Library::get()?, provider.info.get());
        // SAFETY: the attributes come from the provider's own `fi_info`, or are zeros that leave it
        // the choice. Each object is opened through its parent's table.
        unsafe {
            let open = |fabric| (library.fabric)((*info).fabric_attr, fabric, ptr::null_mut());
            let fabric = Fid::new("fi_fabric", open)?;
            let domain = fabric.open("fi_domain", (*(*fabric.get()).ops).domain, info)?;
            let r#type = (*(*info).domain_attr).av_type;
            let mut attributes = fi_av_attr { r#type, count: size, ..mem::zeroed() };
            let av_open = (*(*domain.get()).ops).av_open;
            let addresses = domain.open("fi_av_open", av_open, &raw mut attributes)?;
            let max = if provider.shares_transmit_contexts { max_shared } else { 0 };
            let transmit_contexts = Mutex::new(TransmitContexts { open: Vec::new(), max });
            let sockets = Mutex::default();
            Ok(Arc::new(Self { sockets, transmit_contexts, addresses, domain, fabric, provider }))
        }
    }

    pub(super) fn ops(&self) -> &fi_ops_domain {
        // SAFETY: an open domain has this table, which never changes.
        unsafe { &*(*self.domain.get()).ops }
    }

    /// Adds `name` to the address vector.
    pub(crate) fn insert_address(&self, name: &Name) -> Result<Peer> {
        /// Providers read an address as their own struct.
        #[repr(align(8))]
        struct Aligned(Name);
        let (table, name, mut peer) = (self.addresses.get(), Aligned(*name), FI_ADDR_UNSPEC);
        // SAFETY: the address vector is open, and the name is aligned and is one that this provider
        // gave to a peer.
        let count = unsafe {
            let insert = require_fn("fi_av_insert", (*(*table).ops).insert)?;
            insert(table, name.0.as_ptr().cast(), 1, &raw mut peer, 0, ptr::null_mut())
        };
        check("fi_av_insert", count)?;
        if let Some(address) = sockets::address_in(&name.0) {
            lock(&self.sockets).insert(peer, address);
        }
        if count == 1 { Ok(Peer(peer)) } else { Err(error("fi_av_insert", libc::EADDRNOTAVAIL)) }
    }

    pub(super) fn socket_of(&self, peer: Peer) -> Option<SocketAddr> {
        lock(&self.sockets).get(&peer.0).copied()
    }

    /// Returns an idle shared transmit context, or else a new one, or at the limit the least used.
    pub(super) fn transmit_context(&self) -> Result<Option<Arc<Fid<fid_stx>>>> {
        let TransmitContexts { open, max } = &mut *lock(&self.transmit_contexts);
        if open.len() < *max && open.iter().all(|it| Arc::strong_count(it) > 1) {
            // SAFETY: the attributes are the provider's own.
            open.push(Arc::new(unsafe {
                let attributes = (*self.provider.info.get()).tx_attr;
                self.domain.open("fi_stx_context", self.ops().stx_ctx, attributes)
            }?));
        }
        Ok(open.iter().min_by_key(|it| Arc::strong_count(it)).cloned())
    }

    /// Whether the provider requires this `FI_MR_*` mode.
    pub(super) fn requires(&self, mode: std::ffi::c_int) -> bool {
        self.provider.mr_mode & mode != 0
    }

    /// Whether a region must be closed before the endpoint that it was registered for.
    pub(crate) fn binds_regions_to_endpoints(&self) -> bool {
        self.requires(FI_MR_ENDPOINT)
    }

    /// Registers `memory`, which is not empty, for `access` through `endpoint`.
    ///
    /// # Safety
    ///
    /// If the access is remote, peers may read and write `memory` until `endpoint` is closed.
    pub(super) unsafe fn register(
        &self,
        memory: *mut [u8],
        access: u64,
        endpoint: &Fid<fid_ep>,
    ) -> Result<Registration> {
        // If we choose the key, it is random so that it cannot be guessed. It is never all ones,
        // which means "no key".
        let key_bits = (8 * self.provider.key_bytes).clamp(1, 63);
        let key = u64::from_ne_bytes(random()?) >> (64 - key_bits);
        let (start, len) = (memory.cast::<c_void>(), memory.len());
        let flags = if self.provider.name.starts_with("verbs") { VERBS_NO_CACHE } else { 0 };
        // SAFETY: the domain is open, and `fi_mr_reg` stores a new region. This function requires
        // that peers may access `memory` if `access` allows it.
        let region = unsafe {
            let register = require_fn("fi_mr_reg", (*(*self.domain.get()).mr).reg)?;
            Fid::new("fi_mr_reg", |region| {
                register(
                    self.domain.fid(),
                    start,
                    len,
                    access,
                    0,
                    key,
                    flags,
                    region,
                    ptr::null_mut(),
                )
            })
        }?;
        if self.requires(FI_MR_ENDPOINT) {
            region.bind("fi_mr_bind", endpoint, 0)?;
            region.enable("fi_mr_enable")?;
        }
        let base =
            if self.requires(FI_MR_VIRT_ADDR) { start.expose_provenance() as u64 } else { 0 };
        Ok(Registration { region, base })
    }
}

impl Registration {
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.region.get()).mem_desc }
    }

    /// The remote key and address of the region's first byte.
    pub(crate) fn remote_addr(&self) -> RemoteAddr {
        // SAFETY: the region is open.
        RemoteAddr { key: unsafe { (*self.region.get()).key }, address: self.base }
    }
}
