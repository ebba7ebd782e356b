//! Makes the *extra connections* of the TCP transport: one over each further link to a peer, and
//! more over a link that one connection cannot fill.
//!
//! An extra connection carries data only from the rank that made it, so the two ranks need not agree
//! on anything. No call waits for one, and one that cannot be made is no failure.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use iccl_bootstrap::{Connector, Link, LinkEnd, LinkEnds};
use iccl_core::transport::Lane;
use iccl_os::Socket;

use super::ControlPlane;
use super::extra_budget::{self, Permit};
use super::purpose::Purpose;
use super::rpc::{Outcome, Rpc, RpcKind};

/// The most connections on which a rank sends to one peer on one lane, including the first.
pub(crate) const MAX_CONNECTIONS: usize = 16;

/// A request is longer than any packet, so that a link whose ends disagree on the MTU is never used.
const REQUEST_BYTES: usize = 64 << 10;

/// The connections that the transport asks for.
pub(crate) enum Wanted {
    /// Those that fill every link, and at least `per_link` on each. The first connection is between
    /// these addresses.
    Links { local: IpAddr, remote: IpAddr, per_link: usize },
    /// One more over the link of the connection that has this index.
    Beside(usize),
}

/// An extra connection that its peer has granted.
pub(super) struct Extra {
    pub peer: usize,
    pub lane: Lane,
    pub index: usize,
    pub socket: Socket,
    pub permit: Permit,
}

pub(super) struct Extras {
    control_plane: Arc<ControlPlane>,
    link_ends: OnceCell<LinkEnds>,
    /// The link of each connection that has been tried, by its index.
    links: HashMap<(usize, Lane), Vec<Link>>,
    in_flight: Vec<(Rpc, Lane, Step)>,
}

enum Step {
    Asking { local: IpAddr, remote: IpAddr, per_link: usize },
    Connecting { index: usize, link: Link, permit: Permit },
}

/// The server's side of [`RpcKind::ConnectExtra`]. Returns the connection's index if it is granted.
pub(super) fn grant(request: &[u8], ranks: usize) -> Option<(usize, Permit)> {
    let index = usize::from(*request.first()?);
    Some((index, Permit::take(ranks)?)).filter(|_| (1..MAX_CONNECTIONS).contains(&index))
}

impl Extras {
    pub(super) fn new(control_plane: Arc<ControlPlane>) -> Self {
        Self { control_plane, link_ends: OnceCell::new(), links: HashMap::new(), in_flight: vec![] }
    }

    fn link_ends(&self) -> &LinkEnds {
        self.link_ends.get_or_init(|| LinkEnds::among(&self.control_plane.interfaces))
    }

    /// The reply to [`RpcKind::Interfaces`].
    pub(super) fn describe_interfaces(&self) -> Vec<u8> {
        bytemuck::cast_slice(&self.link_ends().describe()).to_vec()
    }

    pub(super) fn rpcs(&self) -> impl Iterator<Item = &Rpc> {
        self.in_flight.iter().map(|(rpc, ..)| rpc)
    }

    /// Does what can be done without blocking, and returns the connections that are ready.
    pub(super) fn advance(&mut self) -> Vec<Extra> {
        let wanted = mem::take(&mut self.control_plane.state().wanted_extras);
        wanted.into_iter().for_each(|(peer, lane, wanted)| self.start(peer, lane, wanted));
        let mut ready = Vec::new();
        for (rpc @ Rpc { peer, kind, .. }, lane, step) in mem::take(&mut self.in_flight) {
            match (rpc.advance(|| self.connector(peer, kind, &step)), step) {
                (Outcome::Pending(rpc), step) => self.in_flight.push((rpc, lane, step)),
                (outcome, Step::Asking { local, remote, per_link }) => {
                    let reply = if let Outcome::Answered { reply, .. } = &outcome {
                        reply
                    } else {
                        &[][..]
                    };
                    let ends = reply.chunks_exact(size_of::<LinkEnd>());
                    let theirs = Vec::from_iter(ends.map(bytemuck::pod_read_unaligned));
                    let links = self.link_ends().links(&theirs, local, remote);
                    self.fill_links(peer, lane, links, per_link);
                }
                (outcome, Step::Connecting { index, link, permit }) => {
                    let rank = self.control_plane.peers.rank;
                    match granted_socket(outcome) {
                        Ok(socket) => {
                            let route = socket.describe_route();
                            tracing::info!(rank, peer, ?lane, %link, route, "added a connection");
                            ready.push(Extra { peer, lane, index, socket, permit });
                        }
                        Err(reason) => {
                            tracing::info!(rank, peer, ?lane, %link, reason, "skipped a link");
                        }
                    }
                }
            }
        }
        ready
    }

    fn start(&mut self, peer: usize, lane: Lane, wanted: Wanted) {
        match wanted {
            Wanted::Links { local, remote, per_link } => {
                let links = self.link_ends().links(&[], local, remote);
                if self.link_ends().are_several() || self.control_plane.has_several_addresses(peer)
                {
                    self.links.insert((peer, lane), links);
                    let rpc = Rpc::new(peer, RpcKind::Interfaces, Vec::new());
                    self.in_flight.push((rpc, lane, Step::Asking { local, remote, per_link }));
                } else {
                    self.fill_links(peer, lane, links, per_link);
                }
            }
            Wanted::Beside(index) => {
                let link = self.links.get(&(peer, lane)).and_then(|links| links.get(index));
                if let Some(link) = link.filter(|_| !self.is_scarce()) {
                    self.connect(peer, lane, link.clone());
                }
            }
        }
    }

    fn is_scarce(&self) -> bool {
        extra_budget::is_scarce(self.control_plane.peers.size())
    }

    /// Connects over `links`, of which the first has a connection already.
    fn fill_links(&mut self, peer: usize, lane: Lane, links: Vec<Link>, per_link: usize) {
        self.links.entry((peer, lane)).or_insert_with(|| links[..1].to_vec());
        let rank = self.control_plane.peers.rank;
        if links.len() > 1 {
            let names = Vec::from_iter(links.iter().map(Link::to_string)).join(", ");
            tracing::info!(rank, peer, ?lane, links = names, "found links");
        }
        if self.is_scarce() {
            // The pairs of ranks take turns on the links that claim to be the fastest.
            let best = links.iter().map(|link| link.mbit).max();
            let fastest =
                Vec::from_iter((0..links.len()).filter(|&at| Some(links[at].mbit) == best));
            let chosen = fastest[(rank + peer) % fastest.len()];
            if chosen > 0 {
                self.connect(peer, lane, links[chosen].clone());
            }
            return;
        }
        // Every link gets one connection before any gets two.
        for turn in 0..MAX_CONNECTIONS {
            let links = links
                .iter()
                .skip((turn == 0).into())
                .filter(|it| turn < it.connections.max(per_link));
            links.for_each(|link| self.connect(peer, lane, link.clone()));
        }
    }

    fn connect(&mut self, peer: usize, lane: Lane, link: Link) {
        let tried = self.links.entry((peer, lane)).or_default();
        // An index is never used twice, since the peer may have granted an attempt that failed here.
        let index = tried.len();
        let ranks = self.control_plane.peers.size();
        let is_allowed = index < MAX_CONNECTIONS && index <= extra_budget::per_peer(ranks);
        let Some(permit) = Permit::take(ranks).filter(|_| is_allowed) else { return };
        tried.push(link.clone());
        let rpc = Rpc::new(peer, RpcKind::ConnectExtra(lane), vec![index as u8; REQUEST_BYTES]);
        self.in_flight.push((rpc, lane, Step::Connecting { index, link, permit }));
    }

    fn connector(&self, peer: usize, kind: RpcKind, step: &Step) -> Connector {
        let (control_plane, purpose) = (&*self.control_plane, Purpose::Rpc(kind));
        let Step::Connecting { link, .. } = step else {
            return control_plane.connector(peer, purpose);
        };
        let port = control_plane.addresses[peer].iter().next().map_or(0, |it| it.port());
        Connector::over(link, port, control_plane.key, control_plane.hello(purpose), peer as u32)
    }
}

/// The socket of an [`RpcKind::ConnectExtra`] that has ended, or why there is none.
fn granted_socket(outcome: Outcome) -> Result<Socket, String> {
    match outcome {
        Outcome::Answered { reply, socket } if !reply.is_empty() => Ok(socket),
        Outcome::Answered { .. } => Err("the peer has no descriptors to spare".into()),
        Outcome::Failed(error) => Err(error.to_string()),
        Outcome::Pending(_) | Outcome::GivenUp => Err("no answer".into()),
    }
}
