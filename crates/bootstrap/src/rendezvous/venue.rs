//! Where the root of a meeting is, who starts it, and how a rank gets there.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use iccl_core::{Context, Fault, Result};

use super::{GRACE, Line, root};
use crate::listen::{bind_each, bind_everywhere, is_taken};
use crate::socket::{Endpoint, Socket, retry};
use crate::{Addresses, Claim, Dial, Interface, Key, Lobby, Reach, listen};

/// How long the addresses of a name are tried before it is looked up again.
const LOOK_UP_EVERY: Duration = Duration::from_secs(2);

const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

#[derive(Clone)]
pub(crate) enum Venue {
    /// On this host, where the first rank to come runs the root.
    Host,
    /// [`open_venue`] has started the root, here or at these addresses.
    Opened(Addresses),
    /// Rank 0 runs the root on `host`: at the first of `ports` that is free, or on a listener that
    /// it has inherited.
    Port { host: String, ports: Vec<u16>, inherited: Option<Arc<Socket>> },
}

/// Starts the root of a meeting with `key`, which ends at `expiry` if no rank has come by then.
pub(crate) fn open_venue(key: &Key, me: Claim, expiry: Instant) -> Result<Addresses> {
    let key = root_key(key);
    let (mut listeners, addresses) = listen(Reach::Network, None)?;
    listeners.extend(Socket::claim(&key).context("listen on this host")?);
    root::spawn(Lobby::new(listeners, key, me), expiry)?;
    Ok(addresses)
}

fn root_key(key: &Key) -> Key {
    key.derive("root", &[])
}

impl Venue {
    pub(super) fn enter(&self, key: &Key, me: Claim, deadline: Instant) -> Result<Line> {
        let (key, started) = (root_key(key), Instant::now());
        let dial = |endpoints: Vec<Endpoint>| {
            let patience = deadline.saturating_duration_since(Instant::now()).as_millis();
            let me = Claim { detail: patience.try_into().unwrap_or(u32::MAX), ..me };
            Dial::anybody(endpoints, key, me)
        };
        let line = |(socket, root), verdict| Line { socket, root, verdict };
        match self {
            Self::Host => {
                let mut trouble = io::Error::from(ErrorKind::TimedOut);
                let entered: Result<_> = retry(deadline, || {
                    let listener = Socket::claim(&key).context("listen on this host")?;
                    let serve = |it| root::spawn(Lobby::new(vec![it], key, me), deadline);
                    let verdict = listener.map(serve).transpose()?.unwrap_or_default();
                    match dial(vec![Endpoint::local(&key)]).wait(deadline + GRACE) {
                        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                            trouble = error;
                            verdict.get().cloned().map_or(Ok(None), Err)
                        }
                        answered => answered
                            .map(|answered| answered.map(|it| line(it, verdict)))
                            .context("reach the other ranks"),
                    }
                });
                entered?.ok_or(trouble).context("reach the other ranks")
            }
            Self::Opened(addresses) => {
                let remote = addresses.iter().map(Endpoint::Tcp);
                let mut dial = dial([Endpoint::local(&key)].into_iter().chain(remote).collect());
                let advice = match dial.wait(deadline) {
                    Ok(Some(answered)) => return Ok(line(answered, Arc::default())),
                    Ok(None) => "check that this host can reach it",
                    Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                        "it has exited, or the id has been used or has expired"
                    }
                    Err(error) => return Err(error).context("reach the other ranks"),
                };
                let cause = io::Error::other(format!("{advice} ({})", dial.troubles()));
                Err(cause).context("reach the process that made the unique id, or rank 0")
            }
            Self::Port { host, ports, inherited } => {
                let mut verdict = Arc::default();
                if me.rank == 0 {
                    let listeners =
                        inherited.clone().map_or_else(|| bind(ports), |it| Ok(vec![it]));
                    verdict = root::spawn(Lobby::sharing(listeners?, key, me), deadline)?;
                }
                loop {
                    // The name may not resolve yet, or on its own host not at all.
                    let named = (me.rank > 0).then(|| (host.as_str(), 0).to_socket_addrs());
                    let (ips, unresolved) = match named {
                        Some(Ok(found)) => (found.map(|address| address.ip()).collect(), None),
                        other => (LOOPBACKS.to_vec(), other.and_then(Result::err)),
                    };
                    let at =
                        |&port| ips.iter().map(move |&ip| Endpoint::Tcp(SocketAddr::new(ip, port)));
                    let mut dial = dial(ports.iter().flat_map(at).collect()).patient();
                    let until = deadline.min(Instant::now() + LOOK_UP_EVERY);
                    if let Some(answered) = dial.wait(until).context("reach rank 0")? {
                        return Ok(line(answered, verdict));
                    }
                    verdict.get().cloned().map_or(Ok(()), Err)?;
                    if until == deadline {
                        let troubles =
                            unresolved.map_or(dial.troubles(), |error| error.to_string());
                        let advice = format!("check that it is running on {host} ({troubles})");
                        return Err(super::no_word_from(0, me, started.elapsed(), advice).into());
                    }
                }
            }
        }
    }
}

/// Listens on the first of `ports` that is free.
fn bind(ports: &[u16]) -> Result<Vec<Arc<Socket>>> {
    let chosen = Interface::chosen()?;
    let chosen =
        chosen.map(|chosen| Vec::from_iter(chosen.iter().map(|it| it.ip).chain(LOOPBACKS)));
    for &port in ports {
        let bound = match &chosen {
            Some(ips) => bind_each(ips, port).map(|(listeners, _)| listeners),
            None => bind_everywhere(port).map(|listener| vec![listener]),
        };
        if !bound.as_ref().is_err_and(is_taken) {
            let listeners = bound.context(format_args!("listen on port {port}"))?;
            return Ok(listeners.into_iter().map(Arc::new).collect());
        }
    }
    let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
    let action = format!("listen on port {}", ports.join(" or "));
    Err(Fault::System { action, cause: "another program has it; choose another".into() }.into())
}
