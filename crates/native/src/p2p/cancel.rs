//! Cancels receives that no message has matched. Their senders have not heard of them.

use super::{PointToPoint, TagQueue, Transfer};
use crate::batches::{BatchId, Batches, Queue};

impl PointToPoint {
    /// Ends all operations of `batch` and returns `true` if they are unmatched receives. Otherwise
    /// it changes nothing.
    pub(crate) fn cancel(&mut self, batch: BatchId, batches: &mut Batches) -> bool {
        let (mut queues, _) = batches.in_flight(batch);
        queues.sort_unstable();
        queues.dedup();
        let is_own = |receive: &Transfer| receive.id.batch() == batch;
        let mut matched = batches.size(batch);
        for &queue in &queues {
            let Some(receives) = self.unmatched(queue) else { return false };
            matched -= receives.iter().filter(|it| is_own(it)).take(matched).count();
        }
        if matched > 0 || queues.is_empty() {
            return false;
        }
        for queue in queues {
            for receive in self.unmatched(queue).into_iter().flat_map(|it| it.take_all(is_own)) {
                batches.finish_message(receive.id);
            }
        }
        true
    }

    /// The unmatched receives of `queue`, unless it is one of sends.
    fn unmatched(&mut self, queue: Queue) -> Option<&mut TagQueue<Transfer>> {
        match queue {
            Queue { is_send: true, .. } => None,
            Queue { peer: Some(rank), .. } => Some(&mut self.peers[rank].as_mut()?.inbound.posted),
            Queue { peer: None, .. } => Some(&mut self.shared.from_any),
        }
    }
}
