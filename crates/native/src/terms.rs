//! The settings that shape the exchange, which all ranks must have alike.

use bytemuck::{Pod, Zeroable};
use iccl_bootstrap::Key;
use iccl_core::link::Network;
use iccl_core::settings::{BackendChoice, Transport, name_of};
use iccl_core::{Fault, Result, Settings, Topology, Vendor};

use crate::roster::Card;

/// One rank's settings. Each is a word, so that a disagreement can be shown as the user wrote it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Terms {
    words: [[u8; 16]; SUBJECTS.len()],
    offers_network: u16,
    /// One more than the vendor whose device the rank takes, or 0.
    vendor: u16,
}

const SUBJECTS: [&str; 5] = [
    "INFINICCL_BACKEND",
    "INFINICCL_TRANSPORT",
    "INFINICCL_CHECK",
    "INFINICCL_FIRST_CALL",
    "INFINICCL_ALGORITHMS",
];

/// What carries the bytes that do not go through shared memory.
#[derive(Clone, Copy)]
pub(crate) enum Carrier<'a> {
    Tcp,
    Foreign(&'a dyn Network),
}

/// What follows from the terms.
pub(crate) struct Agreement<'a> {
    pub carrier: Option<Carrier<'a>>,
    /// Whether the carrier serves the ranks of this host too.
    pub is_forced: bool,
    /// Whether the carrier's library runs the collectives.
    pub delegates: bool,
}

impl Terms {
    pub(crate) fn new(
        settings: &Settings,
        network: Option<&dyn Network>,
        vendor: Option<Vendor>,
    ) -> Self {
        let digest = |text| format!("digest {:08x}", Key::from_secret(text).fingerprint() as u32);
        let words = [
            name_of(settings.backend.or(Some(BackendChoice::Native)), BackendChoice::NAMES),
            name_of(settings.transport, Transport::NAMES),
            // Plans always check, so without a delegate the ranks may differ.
            if settings.check && settings.backend == Some(BackendChoice::Mpi) { "1" } else { "0" },
            &settings.first_call.to_string(),
            &settings.algorithms.as_ref().map_or("none".into(), digest),
        ];
        let pad = |word: &str| std::array::from_fn(|at| *word.as_bytes().get(at).unwrap_or(&b' '));
        Self {
            words: words.map(pad),
            offers_network: network.is_some().into(),
            vendor: vendor.map_or(0, |vendor| vendor as u16 + 1),
        }
    }

    pub(crate) fn vendor(&self) -> Option<Vendor> {
        Vendor::ALL.get(usize::from(self.vendor.checked_sub(1)?)).copied()
    }
}

/// Every rank comes to the same agreement, or to the same error.
pub(crate) fn agree<'a>(
    cards: &[Card],
    topology: &Topology,
    settings: &Settings,
    network: Option<&'a dyn Network>,
) -> Result<Agreement<'a>> {
    for (index, subject) in SUBJECTS.into_iter().enumerate() {
        let word =
            |rank: usize| String::from_utf8_lossy(cards[rank].terms.words[index].trim_ascii());
        if let Some(rank) = (0..cards.len()).find(|&rank| word(rank) != word(0)) {
            let claims = format!("rank 0 has {}, but rank {rank} has {}", word(0), word(rank));
            return Err(Fault::Disagreement { subject: subject.into(), rank, claims }.into());
        }
    }
    let lacking = cards.iter().position(|card| card.terms.offers_network == 0);
    let network = network.filter(|_| lacking.is_none());
    let delegates = settings.backend == Some(BackendChoice::Mpi);
    let second_host = topology.hosts().get(1).map(|ranks| ranks[0]);
    let refuse = |problem: String| Err(Fault::Unsupported(problem).into());

    let forced = if delegates { Some(Transport::Mpi) } else { settings.transport };
    let carrier = match (forced, second_host) {
        (None | Some(Transport::Shm), None) => None,
        (None, Some(_)) => Some(network.map_or(Carrier::Tcp, Carrier::Foreign)),
        (Some(Transport::Shm), Some(rank)) => {
            return refuse(format!(
                "INFINICCL_TRANSPORT is shm, but ranks 0 and {rank} cannot share memory"
            ));
        }
        (Some(Transport::Tcp), _) => Some(Carrier::Tcp),
        (Some(transport), _) => match network.filter(|network| network.transport() == transport) {
            Some(network) => Some(Carrier::Foreign(network)),
            None => {
                let (rank, name) = (lacking.unwrap_or(0), name_of(forced, Transport::NAMES));
                return refuse(format!("rank {rank} has no way to use {name}"));
            }
        },
    };
    Ok(Agreement { carrier, is_forced: forced.is_some(), delegates })
}
