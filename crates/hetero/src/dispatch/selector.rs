//! Decides which sends and receives must reach the host backend in the order of their calls.

use iccl_core::{Op, OpKind};

/// What a send or a receive is matched by.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Selector {
    /// `None` stands for any rank.
    pub peer: Option<usize>,
    /// `None` stands for any tag.
    pub tag: Option<u32>,
    pub is_receive: bool,
}

impl Selector {
    pub(crate) fn of(op: &Op) -> Self {
        let tag = (!op.accepts.any_tag).then_some(op.tag);
        Self { peer: op.peer, tag, is_receive: op.kind == OpKind::Recv }
    }

    /// Whether the order of the two calls could decide which message is matched with which receive.
    pub(crate) fn competes_with(self, other: Self) -> bool {
        let is_same_tag = self.tag.zip(other.tag).map(|(mine, theirs)| mine == theirs);
        if self.is_receive && other.is_receive {
            is_same_tag.unwrap_or(true)
                && self.peer.zip(other.peer).is_none_or(|(mine, theirs)| mine == theirs)
        } else {
            is_same_tag.unwrap_or(false)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn receives_compete_only_if_one_message_could_match_both() {
        let receive = |peer, tag| Selector { peer, tag, is_receive: true };
        let staged = receive(Some(1), Some(4));
        for tag in [None, Some(4)] {
            assert!(receive(None, tag).competes_with(staged));
            assert!(receive(Some(1), tag).competes_with(staged));
            assert!(!receive(Some(2), tag).competes_with(staged));
        }
        assert!(!receive(None, Some(5)).competes_with(staged));
    }
}
