//! The settings that shape the exchange, which all ranks must have alike.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use iccl_bootstrap::Key;
use iccl_core::link::Network;
use iccl_core::settings::{BackendChoice, Transport, name_of};
use iccl_core::{Fault, Result, Settings, Topology, Vendor};

use crate::roster::Card;
use crate::shm;

/// One rank's settings. Each is a word, so that a disagreement can be shown as the user wrote it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Terms {
    words: [Word<16>; SUBJECTS.len()],
    /// One more than the transport of the network that the rank offers, or 0.
    network: u16,
    /// One more than the vendor whose device the rank takes, or 0.
    vendor: u16,
    /// The rank's `ulimit -f`, which binds shared memory too, in KiB.
    file_limit: u32,
}

/// The start of a text, padded with spaces.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Word<const N: usize>([u8; N]);

impl<const N: usize> Word<N> {
    pub(crate) fn new(text: &str) -> Self {
        Self(std::array::from_fn(|at| *text.as_bytes().get(at).unwrap_or(&b' ')))
    }

    /// The first rank whose word is not rank 0's, and both of them in a phrase.
    pub(crate) fn disagreement<'a>(
        mut words: impl Iterator<Item = &'a Self>,
    ) -> Option<(usize, String)> {
        let first = words.next()?;
        let (rank, other) = (1..).zip(words).find(|(_, word)| *word != first)?;
        let [first, other] =
            [first, other].map(|word| String::from_utf8_lossy(word.0.trim_ascii()));
        Some((rank, format!("rank 0 has {first}, but rank {rank} has {other}")))
    }
}

const SUBJECTS: [&str; 4] =
    ["INFINICCL_BACKEND", "INFINICCL_TRANSPORT", "INFINICCL_FIRST_CALL", "INFINICCL_ALGORITHMS"];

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
    /// A warning, if the carrier stands in for a faster link.
    pub fallback: Option<String>,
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
            &settings.first_call.to_string(),
            &settings.algorithms.as_ref().map_or("none".into(), digest),
        ];
        Self {
            words: words.map(Word::new),
            network: network.map_or(0, |network| network.transport() as u16 + 1),
            vendor: vendor.map_or(0, |vendor| vendor as u16 + 1),
            file_limit: shm::file_limit()
                .map_or(u32::MAX, |it| (it >> 10).try_into().unwrap_or(u32::MAX)),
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
        if let Some((rank, claims)) =
            Word::disagreement(cards.iter().map(|it| &it.terms.words[index]))
        {
            return Err(Fault::Disagreement { subject: subject.into(), rank, claims }.into());
        }
    }
    let is_lacking =
        |card: &Card| card.terms.network == 0 || card.terms.network != cards[0].terms.network;
    let lacking = cards.iter().position(is_lacking);
    let network = network.filter(|_| lacking.is_none());
    let delegates = settings.backend == Some(BackendChoice::Mpi);
    let second_host = topology.hosts().get(1).map(|ranks| ranks[0]);
    let refuse = |problem: String| Err(Fault::Unsupported(problem).into());

    // With both, the network that every rank offers leads to other hosts only, as MPI's does.
    let only = settings.transport.filter(|&transport| transport != Transport::ShmAndOfi);
    let forced = if delegates { Some(Transport::Mpi) } else { only };
    let shortage = forced.is_none().then(|| memory_shortage(cards, topology)).flatten();
    let carrier = match (forced, second_host) {
        (None, _) if shortage.is_some() => Some(network.map_or(Carrier::Tcp, Carrier::Foreign)),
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
    let is_forced = forced.is_some() || shortage.is_some();
    let lacks_network = |card: &Card| card.terms.network == 0;
    let fallback = match carrier.filter(|_| forced.is_none()) {
        None => None,
        Some(Carrier::Tcp) if shortage.is_none() && !cards.iter().all(lacks_network) => {
            let rank = cards.iter().position(lacks_network).unwrap_or(0);
            Some(format!("using TCP instead of MPI, which rank {rank} has no way to use"))
        }
        Some(carrier) => shortage.or_else(|| split_host(cards, topology)).map(|cause| {
            let link = match carrier {
                Carrier::Tcp => "TCP",
                Carrier::Foreign(network) if network.transport() == Transport::Ofi => "libfabric",
                Carrier::Foreign(_) => "MPI",
            };
            format!("using {link} instead of shared memory, since {cause}")
        }),
    };
    Ok(Agreement { carrier, is_forced, delegates, fallback })
}

/// Why some host's ranks cannot have the shared memory that they need, if they cannot.
fn memory_shortage(cards: &[Card], topology: &Topology) -> Option<String> {
    topology.hosts().iter().find_map(|ranks| {
        let needed = shm::file_bytes(ranks.len()).div_ceil(1 << 10);
        let limit_of = |rank: usize| cards[rank].terms.file_limit;
        let rank = *ranks.iter().find(|&&rank| limit_of(rank) < needed as u32)?;
        let limit = limit_of(rank);
        Some(format!("that takes {needed} KiB, and rank {rank} has a limit of {limit} (ulimit -f)"))
    })
}

/// Two ranks that seem to be on one machine but share no memory, if there are any.
fn split_host(cards: &[Card], topology: &Topology) -> Option<String> {
    let mut by_name = HashMap::new();
    topology.hosts().iter().map(|ranks| ranks[0]).find_map(|rank| {
        let name = cards[rank].hostname();
        let other = by_name.insert(name.clone(), rank)?;
        Some(format!(
            "ranks {other} and {rank} are both on {name} but cannot share memory; if that is one \
             machine, run them as one user in one network namespace"
        ))
    })
}
