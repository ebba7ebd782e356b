//! Which provider and adapters a rank uses, and whether it may use them without being asked to.

use std::ffi::CStr;
use std::net::IpAddr;
use std::sync::Once;

use iccl_core::nccl_variables::NcclVariables;
use iccl_core::settings::Env;
use iccl_core::transport::{LocalInfo, Subnets};
use iccl_core::{Context, Error, ErrorDetail, Result};
use if_addrs::IfAddr;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::library::{Library, release, show};
use super::pages::lockable_bytes;
use super::provider::{Provider, Purpose};
use crate::adapters::{Address, Candidates, Place, Sysfs};

/// The provider and the versions of libfabric on which `tests/tests/verbs` has passed.
const TESTED_PROVIDER: &CStr = c"verbs;ofi_rxm";
const TESTED_RELEASES: [u32; 2] = [release(1, 17), release(2, 6)];

/// The providers that a rank takes if it has asked for libfabric, the best first. Any other, such
/// as the unfinished `verbs;ofi_rxd`, must be named in `FI_PROVIDER`.
const ALLOWED: [&str; 8] =
    ["verbs;ofi_rxm", "efa", "cxi", "opx", "psm2", "tcp;ofi_rxm", "tcp", "sockets"];

/// Every rail of every communicator pins tens of megabytes, and large transfers their buffers.
const MIN_LOCKABLE_BYTES: u64 = 1 << 30;

const OVERRIDE: &str = "INFINICCL_TRANSPORT=shm,ofi uses it all the same";

/// Fails with the reason if this rank must not use libfabric without being asked to.
pub(crate) fn check_default() -> Result<()> {
    // libfabric is not even loaded on EFA, so that NCCL's plug-in is the first to configure it.
    let sysfs = Sysfs::real();
    if sysfs.active_adapters().iter().all(|it| sysfs.driver(it).is_some_and(|it| it == "efa")) {
        return Err(unsupported(format!("EFA has not been tested; {OVERRIDE}")));
    }
    if let Some(limit) = lockable_bytes().filter(|&it| it < MIN_LOCKABLE_BYTES) {
        let (limit, need) = (limit >> 10, MIN_LOCKABLE_BYTES >> 10);
        return Err(unsupported(format!(
            "it may lock {limit} KiB of memory (ulimit -l), and RDMA needs {need}"
        )));
    }
    let library = Library::get()?;
    let problem = match &library.verbs {
        _ if !TESTED_RELEASES.contains(&library.release) => {
            let (found, tested) = (show(library.release), TESTED_RELEASES.map(show).join(" and "));
            format!("libfabric is version {found}, and only {tested} have been tested; {OVERRIDE}")
        }
        _ if library.fork_guard.is_forked_child() => {
            "it was forked from a process that had opened the adapters".into()
        }
        None => "libibverbs finds no adapter; check ibv_devices and /dev/infiniband".into(),
        Some(verbs) if !verbs.copies_on_fork => {
            format!("a fork is safe only from Linux 5.12 and rdma-core 35; {OVERRIDE}")
        }
        Some(verbs) if verbs.max_completions.is_none() => {
            format!("libfabric can crash on adapters without shared receive queues; {OVERRIDE}")
        }
        Some(_) => return Ok(()),
    };
    Err(unsupported(problem))
}

/// The subnets of this rank's adapters. If `must_be_tested`, only the tested provider will do.
pub(crate) fn survey(local_info: &LocalInfo, must_be_tested: bool) -> Result<Subnets> {
    let all = best_provider(Purpose::Messages, local_info, must_be_tested)?;
    Ok(if all[0].is_software {
        Subnets::new(&[], &[])
    } else {
        candidates(&all, local_info)?.subnets()
    })
}

impl Provider {
    /// The best provider for `purpose`, on each of this rank's [rails](crate::adapters). There is at
    /// least one. Ranks may have different numbers of them, and a rail reaches those of its index.
    pub(crate) fn rails(purpose: Purpose, local_info: &LocalInfo) -> Result<Vec<Self>> {
        let all = best_provider(purpose, local_info, false)?;
        let (name, addresses) = (all[0].name.clone(), &local_info.addresses);
        let (chosen, lack) = if all[0].is_software {
            (
                Vec::from_iter(by_address(&all, addresses)),
                format!("none of the addresses {addresses:?}"),
            )
        } else {
            (candidates(&all, local_info)?.rails(&local_info.subnets), "lost an adapter".into())
        };
        if chosen.is_empty() {
            return Err(unsupported(format!("libfabric's provider {name} has {lack}")));
        }
        let mut all = Vec::from_iter(all.into_iter().map(Some));
        Ok(chosen.into_iter().filter_map(|index| all[index].take()).collect())
    }

    /// The first of [`Self::rails`].
    pub(crate) fn pick(purpose: Purpose, local_info: &LocalInfo) -> Result<Self> {
        Ok(Self::rails(purpose, local_info)?.swap_remove(0))
    }
}

/// Every adapter and address of the best provider. There is at least one.
fn best_provider(
    purpose: Purpose,
    local_info: &LocalInfo,
    must_be_tested: bool,
) -> Result<Vec<Provider>> {
    let library = Library::get()?;
    // A forked child shares its parent's open adapters, but not their mappings.
    let is_child = library.fork_guard.is_forked_child();
    let mut all = Vec::new();
    if let Some(verbs) = library.verbs.as_ref().filter(|_| !is_child) {
        static PROTECT: Once = Once::new();
        PROTECT.call_once(|| {
            if !verbs.copies_on_fork && !verbs.keep_pages_from_children() {
                tracing::warn!("a fork can corrupt RDMA transfers here; set RDMAV_FORK_SAFE=1");
            }
        });
        // Asking by name keeps the other providers from probing the hardware.
        all = Provider::list(purpose, local_info, Some(TESTED_PROVIDER))?;
    }
    if all.is_empty() && !must_be_tested {
        all = Provider::list(purpose, local_info, None)?;
    }
    let (listed, nccl) = (all.len(), NcclVariables::followed());
    all.retain(|it| !it.name.starts_with("verbs") || Sysfs::real().is_allowed(&it.device, &nccl));
    let named = Env::process().get("FI_PROVIDER");
    let usable = all.iter().filter(|it| it.is_software || !is_child);
    let ranked = usable.filter_map(|it| {
        Some((it.is_software, preference(&it.name, named.as_deref())?, it.name.clone()))
    });
    let Some((.., best)) = ranked.min() else {
        let need = match purpose {
            _ if must_be_tested => "verbs;ofi_rxm, which needs an adapter with an IP address",
            Purpose::Messages => "of reliable messages and RMA reads",
            Purpose::Rma => "of RMA and atomics",
        };
        let among = named.map(|it| format!(" among FI_PROVIDER={it:?}")).unwrap_or_default();
        let allowed = if all.len() < listed { " on the adapters of NCCL_IB_HCA" } else { "" };
        return Err(unsupported(format!(
            "libfabric has no provider {need}{among}{allowed}; fi_info lists those here"
        )));
    };
    all.retain(|it| it.name == best);
    Ok(all)
}

/// The place of `provider` among those that may be used, if `FI_PROVIDER` has the value `named`.
fn preference(provider: &str, named: Option<&str>) -> Option<usize> {
    let named = named.filter(|list| !list.starts_with('^')).unwrap_or_default();
    let is_named = |layer: &str| named.split([',', ';']).any(|it| it.eq_ignore_ascii_case(layer));
    let is_asked_for = provider.split(';').all(|layer| layer == "ofi_rxm" || is_named(layer));
    ALLOWED.iter().position(|&it| it == provider).or(is_asked_for.then_some(ALLOWED.len()))
}

/// The index of the provider on the interface that our own sockets would use.
fn by_address(all: &[Provider], addresses: &[IpAddr]) -> Option<usize> {
    let wanted = addresses.iter().map(|&ip| Some(ip)).chain([None]);
    wanted.into_iter().find_map(|ip| all.iter().position(|it| it.ip == ip))
}

fn candidates<'a>(all: &'a [Provider], local_info: &LocalInfo) -> Result<Candidates<'a>> {
    let interfaces = if_addrs::get_if_addrs().context("list the network interfaces")?;
    let with_prefix = |ip| match interfaces.iter().find(|it| it.ip() == ip).map(|it| &it.addr) {
        Some(IfAddr::V4(address)) => (ip, address.prefixlen),
        Some(IfAddr::V6(address)) => (ip, address.prefixlen),
        None => (ip, u8::MAX),
    };
    let addresses =
        all.iter().map(|it| Address { adapter: &it.device, ip: it.ip.map(with_prefix) });
    let affinity = sched_getaffinity(None).unwrap_or_default();
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| affinity.is_set(cpu)).collect();
    let place = Place { device: local_info.device.clone(), cpus };
    Ok(Candidates::new(&Vec::from_iter(addresses), Sysfs::real(), &place))
}

fn unsupported(problem: String) -> Error {
    ErrorDetail::Unsupported(problem).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_that_is_not_on_the_list_must_be_named() {
        for named in [None, Some("verbs"), Some("^ofi_rxd,verbs")] {
            assert_eq!(preference("verbs;ofi_rxd", named), None);
            assert_eq!(preference("psm3", named), None);
            assert_eq!(preference("verbs;ofi_rxm", named), Some(0));
        }
        assert_eq!(preference("verbs;ofi_rxd", Some("verbs;ofi_rxd")), Some(ALLOWED.len()));
        assert_eq!(preference("net;ofi_rxm", Some("psm3,NET")), Some(ALLOWED.len()));
    }
}
