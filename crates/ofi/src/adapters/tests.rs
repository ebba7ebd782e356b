//! The choice of rails, on made-up directories that stand in for `/sys`.

use std::fs;
use std::os::unix::fs::symlink;

use iccl_core::nccl_variables::NcclVariables;
use iccl_core::settings::Env;
use tempfile::TempDir;

use super::*;

/// A node with two sockets. Each has two PCI switches, and each switch a device and an adapter.
struct Node {
    sysfs: TempDir,
    addresses: Vec<(String, Option<(IpAddr, u8)>)>,
}

impl Node {
    /// The adapter of switch `n` has the address `ip_of(n)`, in a subnet of 24 bits.
    fn new(ip_of: impl Fn(u8) -> [u8; 4]) -> Self {
        let mut node = Self { sysfs: TempDir::new().unwrap(), addresses: Vec::new() };
        for switch in 0..4 {
            node.add_function(switch, &format!("0000:a{switch}:00.0"));
            node.add_adapter(&format!("mlx5_{switch}"), switch, 200, ip_of(switch));
        }
        node
    }

    fn write(&self, file: &str, text: &str) {
        let file = self.sysfs.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{text}\n")).unwrap();
    }

    fn link(&self, link: &str, target: &str) {
        let link = self.sysfs.path().join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(self.sysfs.path().join(target), link).unwrap();
    }

    fn add_function(&self, switch: u8, address: &str) -> String {
        let path = format!("devices/pci0000:0{}/0000:00:0{switch}.0/{address}", switch / 2);
        self.write(&format!("{path}/local_cpulist"), ["0-7", "8-15"][usize::from(switch / 2)]);
        self.link(&format!("bus/pci/devices/{address}"), &path);
        path
    }

    fn add_adapter(&mut self, name: &str, switch: u8, gbit: u32, ip: [u8; 4]) {
        let function = self.add_function(switch, &format!("0000:b{}:00.0", self.addresses.len()));
        let class = format!("class/infiniband/{name}");
        self.link(&format!("{class}/device"), &function);
        self.write(&format!("{class}/ports/1/state"), "4: ACTIVE");
        self.write(&format!("{class}/ports/1/rate"), &format!("{gbit} Gb/sec (4X HDR)"));
        self.addresses.push((name.into(), Some(("fe80::1".parse().unwrap(), 64))));
        self.addresses.push((name.into(), Some((ip.into(), 24))));
    }

    fn candidates(&self, place: &Place) -> Candidates<'_> {
        let addresses = self.addresses.iter().map(|(adapter, ip)| Address { adapter, ip: *ip });
        Candidates::new(&Vec::from_iter(addresses), Sysfs(self.sysfs.path()), place)
    }
}

fn device(index: usize) -> Place {
    Place { device: Some((index, format!("00000000:A{index}:00.0"))), cpus: Vec::from_iter(0..16) }
}

fn cpus(cpus: std::ops::Range<usize>) -> Place {
    Place { device: None, cpus: cpus.collect() }
}

/// The names of each rank's rails, joined by spaces.
fn rails<const N: usize>(ranks: [(&Node, Place); N]) -> [String; N] {
    let all = ranks.each_ref().map(|(node, place)| (node, node.candidates(place)));
    let shared = Subnets::shared(&all.each_ref().map(|(_, candidates)| candidates.subnets()));
    all.map(|(node, candidates)| {
        let rails = candidates.rails(&shared).into_iter().map(|it| &node.addresses[it]);
        assert!(rails.clone().all(|(_, ip)| ip.unwrap().0.is_ipv4()));
        Vec::from_iter(rails.map(|(name, _)| name.as_str())).join(" ")
    })
}

#[test]
fn on_one_subnet_a_rank_takes_the_adapters_beside_its_device_or_its_cpus() {
    let [a, b] = [0, 10].map(|node| Node::new(|switch| [10, 0, 0, node + switch]));
    assert_eq!(rails([(&a, device(3)), (&b, device(1))]), ["mlx5_3", "mlx5_1"]);
    assert_eq!(rails([(&a, cpus(0..4)), (&b, cpus(12..16))]), ["mlx5_0 mlx5_1", "mlx5_3 mlx5_2"]);
    assert_eq!(rails([(&a, cpus(0..16))]), ["mlx5_0 mlx5_1 mlx5_2 mlx5_3"]);
}

#[test]
fn with_a_subnet_for_each_rail_all_ranks_take_the_same_subnets_in_the_same_order() {
    let a = Node::new(|switch| [10, 0, switch, 1]);
    assert_eq!(rails([(&a, device(2)), (&a, device(2))]), ["mlx5_2"; 2]);
    assert_eq!(rails([(&a, device(0)), (&a, device(3)), (&a, device(3))]), ["mlx5_3 mlx5_0"; 3]);
    let reversed = Node::new(|switch| [10, 0, 3 - switch, 2]);
    assert_eq!(rails([(&a, device(0)), (&reversed, device(3))]), ["mlx5_0", "mlx5_3"]);
}

#[test]
fn a_slow_adapter_loses_though_it_is_nearer_and_has_the_only_shared_subnet() {
    let [a, b] = [0, 1].map(|index| {
        let mut node = Node::new(|switch| [10, index, switch, 1]);
        node.add_adapter("management", 0, 25, [192, 168, 0, index]);
        node.addresses.retain(|(name, _)| name != "mlx5_0");
        node
    });
    assert_eq!(rails([(&a, device(0)), (&b, device(2))]), ["mlx5_1", "mlx5_2"]);
}

#[test]
fn a_subnet_that_one_rank_lacks_is_not_used() {
    let [a, mut b] = [1, 2].map(|node| Node::new(|switch| [10, 0, switch, node]));
    b.addresses.retain(|(name, _)| name == "mlx5_2");
    assert_eq!(rails([(&a, device(0)), (&b, device(0))]), ["mlx5_2"; 2]);
}

#[test]
fn nccl_ib_hca_applies_to_the_active_ports_of_a_domains_adapter() {
    let node = Node::new(|switch| [10, 0, 0, switch]);
    let nccl = NcclVariables(Env::of(&[("NCCL_IB_HCA", "=mlx5_0:1,mlx5_1:2")]));
    let is_allowed = |domain| Sysfs(node.sysfs.path()).is_allowed(domain, &nccl);
    assert_eq!(["mlx5_0-rdm", "mlx5_1", "mlx5_2"].map(is_allowed), [true, false, false]);
}

#[test]
fn only_an_adapter_with_an_active_port_counts() {
    let node = Node::new(|switch| [10, 0, 0, switch]);
    for switch in 1..4 {
        node.write(&format!("class/infiniband/mlx5_{switch}/ports/1/state"), "1: DOWN");
    }
    let sysfs = Sysfs(node.sysfs.path());
    assert_eq!(sysfs.active_adapters(), ["mlx5_0"]);
    assert_eq!((sysfs.mbit("mlx5_0-rdm"), sysfs.mbit("mlx5_1")), (200_000, 0));
    assert!(Sysfs(&node.sysfs.path().join("nothing")).active_adapters().is_empty());
}
