//! Turns a meeting into an engine with its links.

use std::net::IpAddr;
use std::sync::Arc;

use iccl_algo::Table;
use iccl_bootstrap::{Claim, HostMemory, Meeting};
use iccl_core::clock::Deadline;
use iccl_core::link::{Network, Site};
use iccl_core::settings::Transport;
use iccl_core::{Fault, Result, Settings, Vendor};
use iccl_reduce::Kernels;

use crate::abroad::Abroad;
use crate::collectives::{Collectives, Plans};
use crate::cores::{CpuMask, cores_per_rank, cpus_of, stream_bytes};
use crate::driver::Driver;
use crate::engine::Engine;
use crate::links::Links;
use crate::messages::Messages;
use crate::roster::{Card, Roster};
use crate::shm::{Board, Membership, Presence, ShmLink};
use crate::switchboard::Service;
use crate::terms::{Carrier, Terms, agree};
use crate::watch::Watch;

/// The most times that [`connect`] swaps cards.
pub(crate) const MOST_EXCHANGES: usize = 2;

// Dropped in this order: nothing is sent after the rank shows as having left, and it shows that
// before it stops answering.
pub(crate) struct Connection {
    _budget: Membership,
    pub driver: Arc<Driver>,
    _presence: Presence,
    pub service: Option<Service>,
    pub table: Table,
    /// The cores that each rank of this host has. With 0, they outnumber them.
    pub cores: usize,
    /// Whether threads other than the callers' may drive the engine.
    pub allows_background: bool,
    pub route: Option<IpAddr>,
    /// What leads to other hosts, and whether it was asked for and so leads to every rank.
    pub transport: Transport,
    pub is_forced: bool,
    pub site: Site,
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
    fn take(meeting: &Meeting<'_>, terms: Terms, deadline: &Deadline) -> Result<Self> {
        let me = Claim::new(meeting.rank, meeting.size);
        let (memory, (board, seat)) = HostMemory::find(&meeting.key, me, deadline, Board::join)?;
        board.seat(seat).show_cpus(&CpuMask::current());
        let board = Arc::new(board);
        let presence = Presence::show(Arc::clone(&board), seat)?;
        Ok(Self { card: Card::new(memory.token(), seat, terms), memory, board, presence })
    }
}

pub(crate) fn connect(
    meeting: &mut Meeting<'_>,
    settings: &Settings,
    network: Option<&dyn Network>,
    vendor: Option<Vendor>,
) -> Result<Connection> {
    let deadline = &Deadline::after(settings.timeout);
    let seating = Seating::take(meeting, Terms::new(settings, network, vendor), deadline);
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
    let mut site = roster.site();
    let carrier = agreement.carrier;
    let Abroad { link, delegate, service } =
        Abroad::reach(meeting, &roster, &agreement, &mut site, settings).map_err(report)?;
    let file = (!agreement.is_forced || carrier.is_none()).then(|| memory.file());
    let shm = ShmLink::new(file, Arc::clone(&roster), settings).map_err(report)?;

    let masks: Vec<_> = roster.neighbours().map(|(_, seat)| seat.cpus()).collect();
    let (cores, kernels) = (cores_per_rank(&masks), Kernels::detect(settings.simd));
    let (rank, size, hosts) = (roster.rank, roster.size(), roster.topology.hosts().len());
    let (transport, allows_background) = match carrier {
        None => (Transport::Shm, true),
        Some(Carrier::Tcp) => (Transport::Tcp, true),
        Some(Carrier::Foreign(network)) => (network.transport(), network.allows_background()),
    };
    tracing::info!(rank, size, hosts, ?transport, crowded = cores == 0, simd = ?kernels.simd(), "joined");

    // Ranks that take turns on a core have no cache of their own, and each chunk may cost a switch.
    let has_own_core = cpus_of(&masks) >= masks.len();
    let has_own_cache = link.is_none() && has_own_core;
    let cache = cards.iter().map(|card| card.core_cache as usize).min().filter(|_| has_own_cache);
    let plans = Plans::new(rank, Arc::clone(&roster.topology), table.clone(), cache);
    let stream_bytes = stream_bytes(settings, masks.len());
    let collectives = Collectives::new(plans, kernels, delegate, settings, stream_bytes);
    let messages = Messages::new(rank, size, settings, stream_bytes, allows_background);
    let account = shm.account();
    let links = Links::new(shm, link, agreement.is_forced, has_own_core, &roster);
    let switchboard = service.as_ref().map(Service::switchboard);
    let watch = Watch::new(Arc::clone(&roster), switchboard, settings.timeout);
    let engine = Engine::new(Arc::clone(&roster), links, collectives, messages, watch);
    let driver = Arc::new(Driver::new(engine, roster));
    let trimmed = Arc::clone(&driver);
    let trim = move || _ = trimmed.try_lock().map(|mut engine| engine.links().trim());
    let route = meeting.exchange.route();
    let is_forced = agreement.is_forced && carrier.is_some();
    Ok(Connection {
        _budget: account.join(trim),
        driver,
        _presence: presence,
        service,
        table,
        cores,
        allows_background,
        route,
        transport,
        is_forced,
        site,
    })
}
