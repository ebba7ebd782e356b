//! Decides which sends and receives must reach the host backend in the order of their calls.

use iccl_core::{Op, OpKind};

/// What a send or a receive is matched by, except for its peer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Selector {
    /// `None` stands for any tag.
    pub tag: Option<u32>,
    pub is_receive: bool,
}

impl Selector {
    pub(crate) fn of(op: &Op) -> Self {
        Self { tag: (!op.accepts.any_tag).then_some(op.tag), is_receive: op.kind == OpKind::Recv }
    }

    /// Whether the order of the two calls could decide which message is matched with which receive.
    pub(crate) fn competes_with(self, other: Self) -> bool {
        match self.tag.zip(other.tag) {
            Some((mine, theirs)) => mine == theirs,
            None => self.is_receive && other.is_receive,
        }
    }
}
