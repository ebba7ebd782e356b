//! Opens a TCP port, on no more addresses than it needs.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use iccl_core::{Context, Result};
use iccl_os::Socket;

use crate::interfaces::is_link_local;
use crate::ports::is_taken;
use crate::{Addresses, Interface, Ports};

/// Who must be able to connect to a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenScope {
    /// Processes of this node, through loopback.
    Node,
    /// Other nodes too, through any interface or those that `INFINICCL_SOCKET_IFNAME` names.
    Network,
}

/// Listens on a free port, and returns the addresses at which it can be reached.
///
/// `route` is an address of this node that is known to work, and is offered first.
pub fn listen(scope: ListenScope, route: Option<IpAddr>) -> Result<(Vec<Socket>, Addresses)> {
    let (chosen, ports) = (Interface::chosen()?, Ports::allowed()?);
    let (listeners, mut ips) = match (scope, chosen) {
        (ListenScope::Node, _) => {
            let bind = |ip: IpAddr| ports.bind(|port| bind_each(&[(ip, 0).into()], port));
            let on_ipv4 = bind(Ipv4Addr::LOCALHOST.into());
            let bound = on_ipv4.or_else(|error| bind(Ipv6Addr::LOCALHOST.into()).or(Err(error)));
            bound.context("listen on loopback")?
        }
        (ListenScope::Network, Some(chosen)) => {
            let addresses = Vec::from_iter(Interface::usable(chosen, route).map(|it| it.at(0)));
            let bound = ports.bind(|port| bind_each(&addresses, port));
            bound.context("listen on the interfaces that the settings name")?
        }
        (ListenScope::Network, None) => {
            let listed = Interface::usable(Interface::all()?, route).map(|interface| interface.ip);
            let ips = route.into_iter().chain(listed.filter(|&ip| Some(ip) != route)).collect();
            (vec![ports.bind(bind_everywhere).context("listen on the network")?], ips)
        }
    };
    ips.sort_by_key(|&ip| (ip.is_loopback(), Some(ip) != route, is_link_local(ip)));
    let port = listeners[0].address().context("read a listener's port")?.port();
    Ok((listeners, Addresses::new(port, ips)))
}

/// One listener for IPv6 and IPv4, or for IPv4 alone if the kernel has no IPv6.
pub(crate) fn bind_everywhere(port: u16) -> io::Result<Socket> {
    match Socket::listen((Ipv6Addr::UNSPECIFIED, port).into()) {
        Err(error) if !is_taken(&error) => Socket::listen((Ipv4Addr::UNSPECIFIED, port).into()),
        bound => bound,
    }
}

/// Listens on the same port of every usable address, and returns the listeners and their addresses.
/// Fails if no address is usable.
pub(crate) fn bind_each(
    addresses: &[SocketAddr],
    mut port: u16,
) -> io::Result<(Vec<Socket>, Vec<IpAddr>)> {
    let (mut listeners, mut bound) = (Vec::new(), Vec::new());
    for (index, &(mut address)) in addresses.iter().enumerate() {
        if addresses[..index].contains(&address) {
            continue;
        }
        address.set_port(port);
        let listener = match Socket::listen(address) {
            // An IPv6 address is listed before the kernel has made sure that it is unique.
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => continue,
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => continue,
            listener => listener?,
        };
        port = listener.address()?.port();
        listeners.push(listener);
        bound.push(address.ip());
    }
    if bound.is_empty() {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    Ok((listeners, bound))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_has_worked_is_offered_though_its_interface_is_not_listed_as_up() {
        let route = IpAddr::from([192, 0, 2, 7]);
        let (_listeners, addresses) = listen(ListenScope::Network, Some(route)).unwrap();
        assert_eq!(addresses.iter().next().map(|address| address.ip()), Some(route));
    }
}
