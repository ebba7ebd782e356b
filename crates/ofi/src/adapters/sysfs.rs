//! What the kernel says about a node's RDMA adapters, and how near each is to a rank.

use std::fs;
use std::path::{Path, PathBuf};

use iccl_core::nccl_variables::NcclVariables;
use iccl_os::procfs::parse_cpu_list;

/// A directory that is laid out as `/sys` is.
#[derive(Clone, Copy)]
pub(crate) struct Sysfs<'a>(pub &'a Path);

/// Where a rank is in its node. None of it depends on a communicator.
#[derive(Default)]
pub(crate) struct Place {
    /// The index and the PCI address of its device.
    pub device: Option<(usize, String)>,
    /// The CPUs on which it may run.
    pub cpus: Vec<usize>,
}

/// How near an adapter is to a rank. The greater is the nearer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Nearness {
    /// How many PCI bridges it shares with the rank's device, the host bridge included.
    shared_bridges: usize,
    /// Whether it is local to a CPU of the rank's device or, without a device, of the rank.
    shares_cpus: bool,
}

impl Sysfs<'_> {
    pub(crate) fn real() -> Self {
        Self(Path::new("/sys"))
    }

    /// The names of the adapters that have an active port.
    pub(crate) fn active_adapters(self) -> Vec<String> {
        let names = entries(&self.0.join("class/infiniband"))
            .filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        names.filter(|name| self.active_ports(name).next().is_some()).collect()
    }

    /// Whether `NCCL_IB_HCA` allows some active port of `adapter`, or it has none.
    pub(crate) fn is_allowed(self, adapter: &str, nccl: &NcclVariables<'_>) -> bool {
        let name = |path: PathBuf| path.file_name().unwrap_or_default().display().to_string();
        let (ports, adapter) = (self.active_ports(adapter), name(self.directory(adapter)));
        let mut ports = ports.peekable();
        ports.peek().is_none() || ports.any(|port| nccl.allows_port(&adapter, &name(port)))
    }

    /// The name of the kernel's driver, if the adapter is hardware.
    pub(crate) fn driver(self, adapter: &str) -> Option<String> {
        let driver = fs::read_link(self.directory(adapter).join("device/driver")).ok()?;
        Some(driver.file_name()?.to_str()?.to_owned())
    }

    /// The speed of the fastest active port in Mbit/s, or 0 if it is not known.
    pub(crate) fn mbit(self, adapter: &str) -> u32 {
        // Such as `2.5 Gb/sec (1X SDR)`.
        let gbit = |port: PathBuf| text(&port.join("rate")).split(' ').next()?.parse::<f64>().ok();
        self.active_ports(adapter).filter_map(gbit).map(|it| (it * 1e3) as u32).max().unwrap_or(0)
    }

    pub(crate) fn nearness(self, adapter: &str, place: &Place) -> Nearness {
        let Ok(adapter) = self.directory(adapter).join("device").canonicalize() else {
            return Nearness::default();
        };
        let device = place.device.as_ref().and_then(|(_, address)| self.pci_device(address));
        let cpus_of = |path: &Path| parse_cpu_list(&text(&path.join("local_cpulist")));
        let cpus = device.as_deref().and_then(cpus_of).unwrap_or_else(|| place.cpus.clone());
        let shared_bridges = device.map_or(0, |device| {
            let shared = device.iter().zip(&adapter).take_while(|(ours, theirs)| ours == theirs);
            shared.skip_while(|(name, _)| !name.as_encoded_bytes().starts_with(b"pci")).count()
        });
        let shares_cpus = cpus_of(&adapter).is_some_and(|it| it.iter().any(|it| cpus.contains(it)));
        Nearness { shared_bridges, shares_cpus }
    }

    /// Runtimes write an address in capitals, and some with a domain of eight digits.
    fn pci_device(self, address: &str) -> Option<PathBuf> {
        let (domain, rest) = address.split_once(':')?;
        let name = format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase());
        self.0.join("bus/pci/devices").join(name).canonicalize().ok()
    }

    /// `adapter` may be the name of a libfabric domain, which can have a suffix such as `-rdm`.
    fn directory(self, adapter: &str) -> PathBuf {
        let names = [adapter, adapter.rsplit_once('-').map_or(adapter, |(name, _)| name)];
        let paths = ["class/infiniband", "class/cxi"]
            .map(|it| names.map(|name| self.0.join(it).join(name)));
        paths.iter().flatten().find(|path| path.exists()).unwrap_or(&paths[0][0]).clone()
    }

    fn active_ports(self, adapter: &str) -> impl Iterator<Item = PathBuf> + use<> {
        let ports = entries(&self.directory(adapter).join("ports"));
        ports.filter(|port| text(&port.join("state")).ends_with(" ACTIVE"))
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}
