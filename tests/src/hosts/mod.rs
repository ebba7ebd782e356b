//! Simulates several nodes on one machine with namespaces. This needs root, util-linux and
//! iproute2.
//!
//! Each host has its own name, network, `/etc/hosts` and `/dev/shm`, and shares all other files.
//! Its `eth0` is connected to a bridge in a separate namespace, and there is no route to the
//! outside.
//!
//! ```no_run
//! use iccl_tests::{Hosts, Job, as_rank};
//!
//! let program = as_rank(|| comm::Communicator::world().unwrap().barrier().unwrap());
//! Hosts::new(2).start(&Job::new(3, program), &[0, 1, 0]).wait().assert_success();
//! ```

mod firewall;
mod links;
mod namespace;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::IpAddr;
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use tempfile::TempDir;

pub use self::firewall::Connection;
pub(crate) use self::namespace::Namespace;
use crate::job::with_torchrun_variables;
use crate::{Job, Running};

/// Hosts on one network, usable as a slice of [`Host`]. Dropping it kills every process on them.
#[derive(Debug)]
pub struct Hosts {
    hosts: Vec<Host>,
    switch: Namespace,
    directory: TempDir,
    next_port: AtomicU16,
}

/// One of [`Hosts`].
#[derive(Debug)]
pub struct Host {
    /// Its hostname, which every host resolves to `address`.
    pub name: String,
    /// The address of its `eth0`.
    pub address: IpAddr,
    names: PathBuf,
    namespace: Namespace,
}

/// The bytes that have passed a host's `eth0`, headers included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traffic {
    /// To other hosts.
    pub sent: u64,
    /// From other hosts.
    pub received: u64,
    /// How many TCP connections the host has accepted.
    pub accepted: u64,
}

impl Traffic {
    /// What has been added since `earlier`.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            sent: self.sent - earlier.sent,
            received: self.received - earlier.received,
            accepted: self.accepted - earlier.accepted,
        }
    }

    /// Asserts that the host has sent `bytes`, and at most a tenth more, besides its answers to
    /// status queries. Ranks that wait make those, each on a connection of its own, so a busy
    /// machine has many.
    #[track_caller]
    pub fn assert_sent_once(self, bytes: u64) {
        const MAX_ANSWER_BYTES: u64 = 20 << 10;
        let most = bytes + bytes / 10 + self.accepted * MAX_ANSWER_BYTES;
        println!("{self:?}, of {bytes} to {most} bytes");
        assert!((bytes..=most).contains(&self.sent));
    }
}

impl Hosts {
    /// `count` hosts that have IPv4 only.
    pub fn new(count: u8) -> Self {
        Self::with_addresses((1..=count).map(|last| IpAddr::from([10, 77, 0, last])))
    }

    /// Creates `count` hosts that have only IPv6, except on loopback.
    pub fn ipv6(count: u8) -> Self {
        Self::with_addresses((1..=count).map(|last| [0xfd77, 0, 0, 0, 0, 0, 0, last.into()].into()))
    }

    fn with_addresses(addresses: impl Iterator<Item = IpAddr>) -> Self {
        let directory = TempDir::with_prefix("iccl-hosts-").expect("a temporary directory");
        let (path, switch) = (directory.path(), Namespace::new());
        switch.shell("ip link add bridge0 up type bridge mcast_snooping 0", &[]);
        let ssh = concat!(env!("CARGO_MANIFEST_DIR"), "/src/hosts/ssh");
        symlink(ssh, path.join("ssh")).expect("a link to the stand-in");
        fs::create_dir(path.join("holders")).expect("a directory");
        let sources = "passwd: files\ngroup: files\nhosts: files\n";
        fs::write(path.join("nsswitch.conf"), sources).expect("a file");

        let rig = format!("rig{:08x}", fastrand::u32(..));
        let add = |(index, address)| Host::new(format!("{rig}-{index}"), address, path, &switch);
        let hosts: Vec<_> = addresses.enumerate().map(add).collect();
        let rig = Self { hosts, switch, directory, next_port: AtomicU16::new(19000) };
        for host in rig.iter() {
            host.set_names(&rig.names());
        }
        rig
    }

    /// What each host's `/etc/hosts` holds at first.
    pub fn names(&self) -> String {
        let lines = self.iter().map(|host| format!("{} {}\n", host.address, host.name));
        lines.chain(["127.0.0.1 localhost\n".into()]).collect()
    }

    /// A stand-in for `ssh` that reaches these hosts by name or address. Its file is named `ssh`.
    pub fn ssh(&self) -> PathBuf {
        self.directory().join("ssh")
    }

    /// A directory that all hosts share, and that is deleted with them.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Returns a port that is free on every host. Each call returns a different one.
    pub fn port(&self) -> u16 {
        self.next_port.fetch_add(1, Ordering::Relaxed)
    }

    /// Starts `job` with rank `r` on host `placement[r]`, using torchrun's variables such as
    /// `RANK`.
    pub fn start(&self, job: &Job, placement: &[usize]) -> Running {
        let port = self.port();
        job.start_with(|rank, program| self.rank(placement, rank, port, program))
    }

    /// Returns the command with which [`Self::start`] runs `rank`, with the rendezvous at `port`.
    pub fn rank(&self, placement: &[usize], rank: usize, port: u16, program: &OsStr) -> Command {
        let command = self[placement[rank]].command(program);
        with_torchrun_variables(command, placement, rank, (&self[placement[0]].name, port))
    }

    /// Makes the switch silently drop every packet to and from `host`.
    pub fn cut_off(&self, host: usize) {
        self.switch.shell(r#"ip link set "$1" nomaster"#, &[self[host].name.as_ref()]);
    }

    /// Makes the switch pass the packets to `host` at `rate`, such as `8mbit`. Under load it delays
    /// them by up to `max_delay`, such as `50ms`, and drops the rest.
    pub fn limit_rate(&self, host: usize, rate: &str, max_delay: &str) {
        let script = r#"tc qdisc add dev "$1" root tbf rate "$2" burst 16kb latency "$3""#;
        self.switch.shell(script, &[self[host].name.as_ref(), rate.as_ref(), max_delay.as_ref()]);
    }

    /// As [`Self::limit_rate`], but only for the packets that `from` sends to `to` over IPv4.
    pub fn limit_link_rate(&self, from: usize, to: usize, rate: &str) {
        // Packets that match no filter bypass the class.
        let script = r#"
            tc qdisc add dev "$1" root handle 1: htb
            tc class add dev "$1" parent 1: classid 1:1 htb rate "$3" burst 16kb quantum 1514
            tc filter add dev "$1" parent 1: protocol ip u32 match ip src "$2" flowid 1:1"#;
        let source = self[from].address.to_string();
        self.switch.shell(script, &[self[to].name.as_ref(), source.as_ref(), rate.as_ref()]);
    }

    /// Makes `host` drop what it sends in its own transmit queue, as it does if its NIC hangs.
    pub fn block_transmit_queue(&self, host: usize) {
        // Once a neighbour's entry had expired, packets would no longer get as far as the queue.
        self[host].shell(
            r#"ip neigh show dev eth0 | while read -r address _ link _; do
                   ip neigh replace "$address" lladdr "$link" dev eth0 nud permanent
               done
               tc qdisc add dev eth0 root pfifo limit 0"#,
        );
    }

    /// Undoes [`Self::cut_off`].
    pub fn reconnect(&self, host: usize) {
        self.switch.shell(r#"ip link set "$1" master bridge0"#, &[self[host].name.as_ref()]);
    }
}

impl Deref for Hosts {
    type Target = [Host];

    fn deref(&self) -> &[Host] {
        &self.hosts
    }
}

impl Host {
    fn new(name: String, address: IpAddr, directory: &Path, switch: &Namespace) -> Self {
        const SET_UP: &str = r#"
            echo "$1" >/proc/sys/kernel/hostname
            touch "$2/$1.hosts"
            mount --bind "$2/$1.hosts" /etc/hosts
            mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
            mount -t tmpfs tmpfs /dev/shm
            mount -t sysfs sysfs /sys
            ip link set lo up
            ip link add eth0 type veth peer name "$1" netns "$3"
            ip link set eth0 addrgenmode none
            case $4 in
                *:*) ip address add "$4/64" dev eth0 nodad ;;
                *) ip address add "$4/24" dev eth0 ;;
            esac
            ip link set eth0 up"#;
        // The kernel takes up to a second to notice that both ends are up.
        const AWAIT_CARRIER: &str =
            "until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done";
        const PLUG_IN: &str = r#"
            ip link set "$1" master bridge0 up
            until ip -details link show "$1" | grep -q 'state forwarding'; do sleep 0.01; done"#;

        let (namespace, ip) = (Namespace::new(), address.to_string());
        let far_end = switch.holder().to_string();
        namespace
            .shell(SET_UP, &[name.as_ref(), directory.as_ref(), far_end.as_ref(), ip.as_ref()]);
        switch.shell(PLUG_IN, &[name.as_ref()]);
        namespace.shell(AWAIT_CARRIER, &[]);
        for alias in [&name, &ip] {
            let holder = namespace.holder().to_string();
            fs::write(directory.join("holders").join(alias), holder).expect("a file");
        }
        Self { names: directory.join(format!("{name}.hosts")), name, address, namespace }
    }

    /// Returns the command prefix that runs a program on this host, in the test's working directory
    /// and without forking.
    pub fn prefix(&self) -> Vec<OsString> {
        self.namespace.prefix()
    }

    /// A command that runs `program` on this host, with the rig's directory as its home.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.namespace.command(program);
        command.envs(self.names.parent().map(|directory| ("HOME", directory)));
        command
    }

    /// Runs `script` on this host and returns what it prints. Panics if it fails.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.namespace.shell(script, &[])
    }

    /// Replaces this host's `/etc/hosts`, which is its only way to resolve a name.
    pub fn set_names(&self, lines: &str) {
        fs::write(&self.names, lines).expect("the file is writable");
    }

    /// The traffic so far.
    pub fn traffic(&self) -> Traffic {
        let counters = self.shell(
            "cd /sys/class/net/eth0/statistics && cat tx_bytes rx_bytes
            nstat --ignore --noupdate --zeros TcpPassiveOpens | awk 'NR == 2 { print $2 }'",
        );
        let counters: Vec<_> = counters.lines().map(|n| n.parse().expect("a number")).collect();
        Traffic { sent: counters[0], received: counters[1], accepted: counters[2] }
    }
}
