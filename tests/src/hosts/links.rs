//! Further networks between the hosts. Network `n` joins their interfaces `eth{n}`, and network 0 is
//! the one that [`Hosts`] start with.

use super::{Host, Hosts};

impl Hosts {
    /// Gives each host an interface `eth{network}` on a new switch, in the subnet
    /// `10.{77 + network}.0.0/24`.
    pub fn add_network(&self, network: usize) {
        self.switch.shell(&format!("ip link add bridge{network} up type bridge"), &[]);
        for index in 0..self.len() {
            let address = format!("10.{}.0.{}", 77 + network, index + 1);
            self.add_interface(index, network, &address, network);
        }
    }

    /// Gives `host` an interface `eth{number}` with `address`, on the switch of `network`.
    pub fn add_interface(&self, host: usize, number: usize, address: &str, network: usize) {
        let (port, switch) = (self.switch_port(host, number), self.switch.holder());
        self[host].shell(&format!(
            "ip link add eth{number} type veth peer name {port} netns {switch}
             ip link set eth{number} addrgenmode none
             ip address add {address}/24 dev eth{number}
             ip link set eth{number} up"
        ));
        let plug_in = format!(
            "ip link set {port} master bridge{network} up
             until ip -details link show {port} | grep -q 'state forwarding'; do sleep 0.01; done"
        );
        self.switch.shell(&plug_in, &[]);
        self[host].shell(&format!(
            "until ip link show eth{number} | grep -q 'state UP'; do sleep 0.01; done"
        ));
    }

    /// Makes the switch pass the packets to each host's `eth{number}` at `rate`, such as `40mbit`.
    pub fn limit_network_rate(&self, number: usize, rate: &str) {
        self.configure_ports(number, |port| {
            format!("tc qdisc add dev {port} root tbf rate {rate} burst 16kb latency 100ms")
        });
    }

    /// Makes the switch silently drop the packets of each host's `eth{number}` that exceed `mtu`.
    pub fn limit_network_mtu(&self, number: usize, mtu: usize) {
        // Segments that the kernel has joined into one packet would pass whatever their size.
        for host in self.iter() {
            host.shell(&format!("ip link set eth{number} gso_max_segs 1"));
        }
        self.configure_ports(number, |port| format!("ip link set {port} mtu {mtu}"));
    }

    /// Makes the switch silently drop every packet of each host's `eth{number}`.
    pub fn cut_network(&self, number: usize) {
        self.configure_ports(number, |port| format!("ip link set {port} nomaster"));
    }

    fn configure_ports(&self, number: usize, command: impl Fn(String) -> String) {
        let commands = (0..self.len()).map(|host| command(self.switch_port(host, number)));
        self.switch.shell(&Vec::from_iter(commands).join("\n"), &[]);
    }

    fn switch_port(&self, host: usize, number: usize) -> String {
        if number == 0 { self[host].name.clone() } else { format!("port{host}-{number}") }
    }
}

impl Host {
    /// The bytes that this host has sent on `eth{number}` so far, headers included.
    pub fn sent_on(&self, number: usize) -> u64 {
        let count = self.shell(&format!("cat /sys/class/net/eth{number}/statistics/tx_bytes"));
        count.trim().parse().expect("a number")
    }
}
