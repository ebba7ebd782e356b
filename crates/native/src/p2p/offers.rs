//! The sends or the receives with one peer whose [`Offer`]s are open, and the notes between them.

use std::collections::BTreeMap;

use iccl_core::transport::{Header, Transport};
use iccl_core::{Note, Offer, OfferState, Result};

use super::{LANE, Transfer};
use crate::transport::Transports;

/// By the message's number.
#[derive(Default)]
pub(super) struct OpenOffers(BTreeMap<u64, Open>);

struct Open {
    transfer: Transfer,
    /// The latest note that the peer has been sent.
    told: Option<Note>,
}

impl Transfer {
    #[inline]
    pub(super) fn offer(&self) -> Option<&Offer> {
        self.pending.op().offer.as_deref()
    }

    /// Whether a send's buffer has its data.
    #[inline]
    pub(super) fn has_data(&self) -> bool {
        self.offer().is_none_or(|offer| offer.state().mine == Note::WITHDRAWN)
    }

    /// Passes a note from `peer` to the offer, if there is one.
    #[inline]
    pub(super) fn hear(&self, peer: usize, note: Note) {
        if let Some(offer) = self.offer() {
            offer.hear(peer, note);
        }
    }
}

impl Open {
    /// This end's latest note, once it is matched. A receive without an offer can only withdraw.
    fn note(&self) -> Option<Note> {
        let Some(offer) = self.transfer.offer() else { return Some(Note::WITHDRAWN) };
        let OfferState { mine, theirs } = offer.state();
        theirs.map(|_| mine)
    }
}

impl OpenOffers {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn insert(&mut self, transfer: Transfer) {
        self.0.insert(transfer.seq, Open { transfer, told: None });
    }

    pub(super) fn get(&self, seq: u64) -> Option<&Transfer> {
        self.0.get(&seq).map(|open| &open.transfer)
    }

    pub(super) fn remove(&mut self, seq: u64) -> Option<Transfer> {
        self.0.remove(&seq).map(|open| open.transfer)
    }

    /// Removes a receive whose sender has been told that it is taken.
    pub(super) fn remove_taken(&mut self) -> Option<Transfer> {
        let (&seq, _) = self.0.iter().find(|(_, open)| open.told == Some(Note::TAKEN))?;
        self.remove(seq)
    }

    /// Sends the new notes of matched offers as headers of type `imm`, and returns whether it sent
    /// any. A receive's first note tells its sender of the match.
    pub(super) fn send_notes(
        &mut self,
        imm: u32,
        peer: usize,
        transport: &mut Transports,
    ) -> Result<bool> {
        let mut has_sent = false;
        for (&seq, open) in &mut self.0 {
            let Some(mine) = open.note().filter(|&note| open.told != Some(note)) else { continue };
            let header = Header { seq, signature: bytemuck::cast(mine), imm, len: 0 };
            if !transport.send(LANE, &[peer], &header, &[])? {
                break;
            }
            (open.told, has_sent) = (Some(mine), true);
        }
        Ok(has_sent)
    }

    pub(super) fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.0.values().map(|open| &open.transfer)
    }
}
