//! Turns a meeting into an engine with its links.

use std::sync::Arc;
use std::time::Instant;

use iccl_bootstrap::{HostMemory, Meeting};
use iccl_core::{Fault, Result, Settings};
use iccl_reduce::Kernels;

use crate::cores::{CpuMask, are_crowded};
use crate::driver::Driver;
use crate::engine::Engine;
use crate::links::Links;
use crate::roster::{Card, Roster};
use crate::shm::{Board, Presence, ShmLink};

/// The most times that [`connect`] swaps cards.
pub(crate) const MOST_EXCHANGES: usize = 1;

pub(crate) struct Connection {
    pub driver: Driver,
    pub presence: Presence,
    /// Whether this host's ranks outnumber their cores.
    pub crowded: bool,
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
    fn take(meeting: &Meeting<'_>, deadline: Instant) -> Result<Self> {
        let (memory, (board, seat)) = HostMemory::find(meeting, deadline, Board::join)?;
        board.seat(seat).show_cpus(&CpuMask::current());
        let board = Arc::new(board);
        let presence = Presence::show(Arc::clone(&board), seat)?;
        Ok(Self { card: Card::new(memory.token(), seat), memory, board, presence })
    }
}

pub(crate) fn connect(mut meeting: Meeting<'_>, settings: &Settings) -> Result<Connection> {
    let deadline = Instant::now() + settings.timeout;
    let seating = Seating::take(&meeting, deadline);
    let card = seating.as_ref().map(|seating| seating.card).map_err(Clone::clone);
    let cards = meeting.swap_cards(card, deadline)?;
    let Seating { mut memory, board, presence, .. } = seating?;
    board.close();
    memory.close();

    let roster = Arc::new(Roster::new(meeting.rank, cards, board));
    if roster.topology.hosts().len() > 1 {
        return Err(Fault::Unsupported("the ranks cannot all share memory".into()).into());
    }
    let shm =
        ShmLink::new(memory.file(), Arc::clone(&roster)).map_err(|error| roster.report(error))?;
    let masks: Vec<_> = roster.neighbours().map(|(_, seat)| seat.cpus()).collect();
    let (crowded, kernels) = (are_crowded(&masks), Kernels::detect(settings.simd));
    tracing::info!(rank = roster.rank, size = roster.size(), crowded, simd = ?kernels.simd(), "joined");

    let engine = Engine::new(Arc::clone(&roster), Links::new(shm), kernels, settings.timeout);
    Ok(Connection { driver: Driver::new(engine, roster), presence, crowded })
}
