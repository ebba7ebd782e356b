//! Describes the messages that a receive which has timed out may have been meant for.

use iccl_core::Signature;
use iccl_core::transport::Transport;

use super::wildcards::{ANY_TAG, PROGRAM_TAGS};
use super::{DATA, LANE, PointToPoint, is_request};
use crate::batches::BatchId;
use crate::transport::Transports;

impl PointToPoint {
    /// Clauses about the messages that differ from an unmatched receive of `batch` only in their tag,
    /// or only in their sender.
    #[cold]
    pub(crate) fn near_misses(&self, batch: BatchId, transports: &mut Transports) -> Vec<String> {
        let directed = self.peers.iter().flatten().flat_map(|peer| peer.inbound.posted.iter());
        let mut unmatched = directed.chain(self.shared.from_any.iter());
        let receive =
            unmatched.find(|it| it.id.batch() == batch && it.signature.tag() < PROGRAM_TAGS);
        let Some(receive) = receive else { return Vec::new() };
        let (peer, tag) = (receive.pending.op().peer, receive.tag());

        let waiting = self.unreceived(transports);
        let clause = |what: &str, wanted: (bool, bool)| {
            let mut messages = waiting.iter().filter(|(rank, signature)| {
                let has_tag = tag == ANY_TAG || tag == signature.tag();
                (peer.is_none_or(|peer| peer == *rank), has_tag) == wanted
            });
            let (rank, signature) = messages.next()?;
            Some(match messages.count() {
                0 => format!("a message is waiting {what}: {signature} from rank {rank}"),
                more => format!(
                    "{} messages are waiting {what}, such as {signature} from rank {rank}",
                    more + 1
                ),
            })
        };
        let other_tag = clause("under another tag", (true, false));
        other_tag.into_iter().chain(clause("from another rank", (false, true))).collect()
    }

    /// The program's messages that are unexpected or next in a transport, with their senders.
    fn unreceived(&self, transports: &mut Transports) -> Vec<(usize, Signature)> {
        let mut messages = Vec::new();
        for (rank, peer) in self.peers.iter().enumerate() {
            let inbound = peer.as_ref().map(|peer| &peer.inbound);
            let stored = inbound.iter().flat_map(|it| it.unexpected.iter()).map(|it| it.header);
            let next_seq = inbound.map_or(self.first_seq, |it| it.next_seq);
            // An error of the transport must not replace the timeout.
            let next = transports.peek(LANE, rank).ok().flatten();
            let next =
                next.filter(|it| it.seq == next_seq && (it.imm == DATA || is_request(it.imm)));
            messages.extend(stored.chain(next).map(|header| (rank, header.signature)));
        }
        messages.retain(|(_, signature)| signature.tag() < PROGRAM_TAGS);
        messages
    }
}
