//! What a rank needs beyond its host's memory, and the second exchange of cards that sets it up.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use iccl_bootstrap::{Addresses, Meeting, Reach, listen};
use iccl_core::clock::Deadline;
use iccl_core::link::{Address, Link, Site};
use iccl_core::{Delegate, Error, Fault, Result, Settings};

use crate::roster::Roster;
use crate::switchboard::{Service, Switchboard};
use crate::tcp::TcpLink;
use crate::terms::{Agreement, Carrier, Word};

#[derive(Default)]
pub(crate) struct Abroad {
    pub link: Option<Box<dyn Link>>,
    pub delegate: Option<Box<dyn Delegate>>,
    pub service: Option<Service>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Directions {
    switchboard: Addresses,
    network: Address,
    /// That of the rank's endpoint, if it has one.
    dialect: Word<38>,
}

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

impl Abroad {
    /// Also fills in the addresses of `site`.
    pub(crate) fn reach(
        meeting: &mut Meeting<'_>,
        roster: &Arc<Roster>,
        agreement: &Agreement<'_>,
        site: &mut Site,
        settings: &Settings,
    ) -> Result<Self> {
        let Some(carrier) = agreement.carrier else { return Ok(Self::default()) };
        // All ranks have the same, so one speaks for them.
        if let Some(fallback) = agreement.fallback.as_ref().filter(|_| roster.rank == 0) {
            tracing::warn!("{fallback}");
        }
        let mut open = || -> Result<_> {
            let reach = if site.spans_hosts { Reach::Network } else { Reach::Host };
            // On one host, another library's network is there only by force, and nobody would call.
            let (listeners, switchboard) = match (reach, carrier) {
                (Reach::Host, Carrier::Foreign(_)) => (Vec::new(), Addresses::new(0, LOOPBACK)),
                _ => listen(reach, meeting.exchange.route())?,
            };
            site.addresses = switchboard.iter().map(|address| address.ip()).collect();
            let endpoint = match carrier {
                Carrier::Tcp => None,
                Carrier::Foreign(network) => Some(network.open(site)?),
            };
            let network = endpoint.as_ref().map_or(Address::zeroed(), |it| it.address());
            let dialect = Word::new(&endpoint.as_ref().map(|it| it.dialect()).unwrap_or_default());
            Ok((Directions { switchboard, network, dialect }, listeners, endpoint))
        };
        let opened = open();
        let mine = opened.as_ref().map(|opened| opened.0).map_err(Clone::clone);
        let all = meeting.swap_cards(mine, &Deadline::after(settings.timeout))?;
        let (_, listeners, endpoint) = opened?;
        if let Some(error) = misunderstanding(&all) {
            return Err(error);
        }

        let directory = all.iter().map(|directions| directions.switchboard).collect();
        let serve = |carries_data| {
            let key = meeting.key.derive("switchboard", &[]);
            Switchboard::serve(Arc::clone(roster), listeners, directory, key, carries_data)
        };
        let Some(endpoint) = endpoint else {
            let service = serve(true)?;
            let link = Box::new(TcpLink::new(service.switchboard(), roster.size()));
            return Ok(Self { link: Some(link), delegate: None, service: Some(service) });
        };
        let service = site.spans_hosts.then(|| serve(false)).transpose()?;
        // Once another host has answered, a refusal means that a rank has gone.
        let hosts = roster.topology.hosts();
        let next = &hosts[(roster.topology.host_of(roster.rank) + 1) % hosts.len()];
        service
            .iter()
            .for_each(|it| it.switchboard().await_news_of(next[site.local_rank % next.len()]));
        let addresses: Vec<_> = all.iter().map(|directions| directions.network).collect();
        let delegate =
            || endpoint.delegate(&addresses, roster.rank, &roster.topology, settings.simd);
        let delegate = agreement.delegates.then(delegate).transpose()?;
        Ok(Self { link: Some(endpoint.connect(&addresses)?), delegate, service })
    }
}

fn misunderstanding(all: &[Directions]) -> Option<Error> {
    let (rank, claims) = Word::disagreement(all.iter().map(|directions| &directions.dialect))?;
    Some(Fault::Disagreement { subject: "the network's provider".into(), rank, claims }.into())
}
