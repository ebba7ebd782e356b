//! Opens a TCP port, on no more addresses than it needs.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use iccl_core::{Context, Result};

use crate::{Addresses, Interface, Socket};

/// How often to look for a port that is free on all of several addresses.
const ATTEMPTS: usize = 16;

/// Who must be able to call a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Processes of this host, through loopback.
    Host,
    /// Other hosts too, through any interface or those that `INFINICCL_SOCKET_IFNAME` names.
    Network,
}

/// Listens on a free port, and says where it can be called.
///
/// `route` is an address of this host that is known to work, and is offered first.
pub fn listen(reach: Reach, route: Option<IpAddr>) -> Result<(Vec<Socket>, Addresses)> {
    let chosen = Interface::chosen()?;
    let (listeners, mut ips) = match (reach, chosen) {
        (Reach::Host, _) => {
            let bind = |ip: IpAddr| Ok((vec![Socket::listen((ip, 0).into())?], vec![ip]));
            let bound: io::Result<_> = bind(Ipv4Addr::LOCALHOST.into());
            bound.or_else(|_| bind(Ipv6Addr::LOCALHOST.into())).context("listen on loopback")?
        }
        (Reach::Network, Some(chosen)) => {
            let ips: Vec<_> = chosen.iter().map(|interface| interface.ip).collect();
            let mut attempts = std::iter::repeat_with(|| bind_each(&ips, 0)).take(ATTEMPTS);
            let bound = attempts.find(|bound| !bound.as_ref().is_err_and(is_taken));
            let bound = bound.unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()));
            bound.context("listen on the interfaces that INFINICCL_SOCKET_IFNAME names")?
        }
        (Reach::Network, None) => {
            // The kernel takes up to a second to list a new interface as up.
            let listed = Interface::all()?.into_iter().map(|interface| interface.ip);
            let ips = route.into_iter().chain(listed.filter(|&ip| Some(ip) != route)).collect();
            (vec![bind_everywhere(0).context("listen on the network")?], ips)
        }
    };
    ips.sort_by_key(|&ip| (ip.is_loopback(), Some(ip) != route));
    let port = listeners[0].address().context("read a listener's port")?.port();
    Ok((listeners, Addresses::new(port, ips)))
}

pub(crate) fn is_taken(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::AddrInUse
}

/// One listener for IPv6 and IPv4, or for IPv4 alone if the kernel has no IPv6.
pub(crate) fn bind_everywhere(port: u16) -> io::Result<Socket> {
    match Socket::listen((Ipv6Addr::UNSPECIFIED, port).into()) {
        Err(error) if !is_taken(&error) => Socket::listen((Ipv4Addr::UNSPECIFIED, port).into()),
        bound => bound,
    }
}

/// Listens on one port of every address that is usable, and of at least one. Returns which.
pub(crate) fn bind_each(ips: &[IpAddr], mut port: u16) -> io::Result<(Vec<Socket>, Vec<IpAddr>)> {
    let (mut listeners, mut bound) = (Vec::new(), Vec::new());
    for &ip in ips {
        if bound.contains(&ip) {
            continue;
        }
        let listener = match Socket::listen((ip, port).into()) {
            // An IPv6 address is listed before the kernel has made sure that it is unique.
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => continue,
            listener => listener?,
        };
        port = listener.address()?.port();
        listeners.push(listener);
        bound.push(ip);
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
        let (_listeners, addresses) = listen(Reach::Network, Some(route)).unwrap();
        assert_eq!(addresses.iter().next().map(|address| address.ip()), Some(route));
    }
}
