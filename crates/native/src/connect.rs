//! Turns a meeting into an engine with its links.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use iccl_algo::Table;
use iccl_bootstrap::{Addresses, HostMemory, Meeting, Reach, listen};
use iccl_core::link::{Address, Link, Network};
use iccl_core::settings::Transport;
use iccl_core::{Delegate, Fault, Result, Settings, Vendor};
use iccl_reduce::Kernels;

use crate::collectives::{Collectives, Plans};
use crate::cores::{CpuMask, cores_per_rank, stream_bytes};
use crate::driver::Driver;
use crate::engine::Engine;
use crate::links::Links;
use crate::messages::Messages;
use crate::roster::{Card, Roster};
use crate::shm::{Board, Presence, ShmLink};
use crate::switchboard::{Service, Switchboard};
use crate::tcp::TcpLink;
use crate::terms::{Agreement, Carrier, Terms, agree};
use crate::watch::Watch;

/// The most times that [`connect`] swaps cards.
pub(crate) const MOST_EXCHANGES: usize = 2;

// Dropped in this order: nothing is sent after the rank shows as having left, and it shows that
// before it stops answering.
pub(crate) struct Connection {
    pub driver: Arc<Driver>,
    _presence: Presence,
    pub service: Option<Service>,
    pub table: Table,
    /// The cores that each rank of this host has. With 0, they outnumber them.
    pub cores: usize,
    /// Whether threads other than the callers' may drive the engine.
    pub allows_background: bool,
    pub route: Option<IpAddr>,
}

/// A rank's place on its host. It is taken before the ranks meet, so that from then on a death is
/// noticed.
struct Seating {
    memory: HostMemory,
    board: Arc<Board>,
    presence: Presence,
    card: Card,
}

impl Seating {
    fn take(meeting: &Meeting<'_>, terms: Terms, deadline: Instant) -> Result<Self> {
        let (memory, (board, seat)) = HostMemory::find(meeting, deadline, Board::join)?;
        board.seat(seat).show_cpus(&CpuMask::current());
        let board = Arc::new(board);
        let presence = Presence::show(Arc::clone(&board), seat)?;
        Ok(Self { card: Card::new(memory.token(), seat, terms), memory, board, presence })
    }
}

pub(crate) fn connect(
    mut meeting: Meeting<'_>,
    settings: &Settings,
    network: Option<&dyn Network>,
    vendor: Option<Vendor>,
) -> Result<Connection> {
    let deadline = Instant::now() + settings.timeout;
    let seating = Seating::take(&meeting, Terms::new(settings, network, vendor), deadline);
    let card = seating.as_ref().map(|seating| seating.card).map_err(Clone::clone);
    let cards = meeting.swap_cards(card, deadline)?;
    let Seating { mut memory, board, presence, card } = seating?;
    board.close();
    board.seat(card.seat as usize).start_at(settings.first_call);
    memory.close();

    let roster = Arc::new(Roster::new(meeting.rank, cards.clone(), board));
    let agreement = agree(&cards, &roster.topology, settings, network)?;
    let mut table = Table::new(&roster.topology);
    if let Some(text) = &settings.algorithms {
        let (name, value) = ("INFINICCL_ALGORITHMS".into(), text.clone());
        table.amend(text, &roster.topology).map_err(|accepts| Fault::Setting {
            name,
            value,
            accepts,
        })?;
    }
    let report = |error| roster.report(error);
    let Abroad { link, delegate, service } =
        Abroad::reach(&mut meeting, &roster, &agreement, settings).map_err(report)?;
    let shm = ShmLink::new(memory.file(), Arc::clone(&roster), settings).map_err(report)?;

    let masks: Vec<_> = roster.neighbours().map(|(_, seat)| seat.cpus()).collect();
    let (cores, kernels) = (cores_per_rank(&masks), Kernels::detect(settings.simd));
    let (rank, size, hosts) = (roster.rank, roster.size(), roster.topology.hosts().len());
    let (transport, allows_background) = match agreement.carrier {
        None => (Transport::Shm, true),
        Some(Carrier::Tcp) => (Transport::Tcp, true),
        Some(Carrier::Foreign(network)) => (network.transport(), network.allows_background()),
    };
    tracing::info!(rank, size, hosts, ?transport, crowded = cores == 0, simd = ?kernels.simd(), "joined");

    let cache = cards.iter().map(|card| card.core_cache as usize).min().filter(|_| link.is_none());
    let plans = Plans::new(rank, Arc::clone(&roster.topology), table.clone(), cache);
    let stream_bytes = stream_bytes(settings, masks.len());
    let collectives = Collectives::new(plans, kernels, delegate, settings, stream_bytes);
    let messages = Messages::new(rank, size, settings, stream_bytes);
    let links = Links::new(shm, link, agreement.is_forced, &roster);
    let switchboard = service.as_ref().map(Service::switchboard);
    let watch = Watch::new(Arc::clone(&roster), switchboard, settings.timeout);
    let engine = Engine::new(Arc::clone(&roster), links, collectives, messages, watch);
    let driver = Arc::new(Driver::new(engine, roster));
    let route = meeting.exchange.route();
    Ok(Connection { driver, _presence: presence, service, table, cores, allows_background, route })
}

/// What a rank needs beyond its host's memory.
#[derive(Default)]
struct Abroad {
    link: Option<Box<dyn Link>>,
    delegate: Option<Box<dyn Delegate>>,
    service: Option<Service>,
}

/// A rank's second card.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Directions {
    switchboard: Addresses,
    network: Address,
}

impl Abroad {
    fn reach(
        meeting: &mut Meeting<'_>,
        roster: &Arc<Roster>,
        agreement: &Agreement<'_>,
        settings: &Settings,
    ) -> Result<Self> {
        let Some(carrier) = agreement.carrier else { return Ok(Self::default()) };
        let open = || -> Result<_> {
            let (listeners, switchboard) = match carrier {
                _ if roster.topology.hosts().len() > 1 => {
                    listen(Reach::Network, meeting.exchange.route())?
                }
                Carrier::Tcp => listen(Reach::Host, None)?,
                Carrier::Foreign(_) => (Vec::new(), Addresses::zeroed()),
            };
            let endpoint = match carrier {
                Carrier::Tcp => None,
                Carrier::Foreign(network) => Some(network.open()?),
            };
            let network = endpoint.as_ref().map_or(Address::zeroed(), |it| it.address());
            Ok((Directions { switchboard, network }, listeners, endpoint))
        };
        let opened = open();
        let mine = opened.as_ref().map(|opened| opened.0).map_err(Clone::clone);
        let all = meeting.swap_cards(mine, Instant::now() + settings.timeout)?;
        let (_, listeners, endpoint) = opened?;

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
        let service = (roster.topology.hosts().len() > 1).then(|| serve(false)).transpose()?;
        let addresses: Vec<_> = all.iter().map(|directions| directions.network).collect();
        let delegate =
            || endpoint.delegate(&addresses, roster.rank, &roster.topology, settings.simd);
        let delegate = agreement.delegates.then(delegate).transpose()?;
        Ok(Self { link: Some(endpoint.connect(&addresses)?), delegate, service })
    }
}
