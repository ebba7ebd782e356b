//! The large messages of one lane from one peer, and the posted receives that they match.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use iccl_core::transport::Header;

use super::packet::Source;
use super::regions::RegionRef;

/// A receive that a collective has posted ahead.
pub(super) struct Post {
    pub header: Header,
    /// The caller's memory, unless the payload goes to a bounce buffer.
    pub into: Option<RegionRef>,
}

/// What has become of a [`Post`].
pub(super) enum Posted {
    Kept,
    /// It is for the message with this number.
    Matched(usize, Post),
    /// Its message has been released already.
    TooLate(Post),
}

/// A large message that has not been released.
pub(super) struct LargeMessage {
    pub header: Header,
    /// `None` if the payload came in packets.
    pub source: Option<Source>,
    is_matched: bool,
    /// Where the payload is read to, once that has been decided.
    pub sink: Option<RegionRef>,
    /// The bytes for which reads have been posted, and those that have arrived.
    pub requested: usize,
    pub arrived: usize,
}

impl LargeMessage {
    pub(super) fn len(&self) -> usize {
        self.header.len as usize
    }

    pub(super) fn is_complete(&self) -> bool {
        self.source.is_none() || self.arrived == self.len()
    }
}

/// Messages are numbered in the order of their arrival.
#[derive(Default)]
pub(super) struct Inbox {
    messages: VecDeque<LargeMessage>,
    /// The number of the first of those.
    pub first: usize,
    /// The number of the first that may be incomplete.
    settled: usize,
    /// How many of those before it were detached. The sender is told of this.
    pub read: u64,
    /// The receives whose messages have not arrived.
    posts: VecDeque<Post>,
    /// By collective, how many messages were released before their receives were posted.
    set_aside: BTreeMap<u64, usize>,
}

impl Inbox {
    pub(super) fn get(&mut self, number: usize) -> &mut LargeMessage {
        &mut self.messages[number - self.first]
    }

    /// Adds a message, and returns its number and the receive that it matches. The messages and
    /// the receives of one collective match in order.
    pub(super) fn arrive(
        &mut self,
        header: Header,
        source: Option<Source>,
    ) -> (usize, Option<Post>) {
        let index =
            self.posts.iter().position(|post| post.header.collective() == header.collective());
        let post = index.and_then(|index| self.posts.remove(index));
        let (is_matched, sink) = (post.is_some(), None);
        let message = LargeMessage { header, source, is_matched, sink, requested: 0, arrived: 0 };
        self.messages.push_back(message);
        self.settle();
        (self.first + self.messages.len() - 1, post)
    }

    /// Matches `post` with a message, or keeps it until that arrives.
    pub(super) fn post(&mut self, post: Post) -> Posted {
        let seq = post.header.collective();
        if let Entry::Occupied(mut count) = self.set_aside.entry(seq) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
            return Posted::TooLate(post);
        }
        let matches = |it: &LargeMessage| !it.is_matched && it.header.collective() == seq;
        let Some(index) = self.messages.iter().position(matches) else {
            self.posts.push_back(post);
            return Posted::Kept;
        };
        self.messages[index].is_matched = true;
        Posted::Matched(self.first + index, post)
    }

    /// Counts the messages that have become complete, up to the first that has not.
    pub(super) fn settle(&mut self) {
        let unsettled = self.messages.range(self.settled - self.first..);
        for message in unsettled.take_while(|message| message.is_complete()) {
            self.settled += 1;
            self.read += u64::from(message.source.is_some());
        }
    }

    /// Removes the first message, if it is complete. Unless it has been matched, its receive is
    /// still to come if the lane `has_posts`.
    pub(super) fn pop(&mut self, has_posts: bool) -> Option<LargeMessage> {
        let message = (self.first < self.settled).then(|| self.messages.pop_front())??;
        self.first += 1;
        if has_posts && !message.is_matched {
            *self.set_aside.entry(message.header.collective()).or_default() += 1;
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    fn header(seq: u64) -> Header {
        Header { seq, len: 100, ..Header::zeroed() }
    }

    fn post(inbox: &mut Inbox, seq: u64) -> Option<usize> {
        match inbox.post(Post { header: header(seq), into: None }) {
            Posted::Matched(number, _) => Some(number),
            _ => None,
        }
    }

    #[test]
    fn a_message_that_was_set_aside_takes_its_receive_with_it() {
        let mut inbox = Inbox::default();
        inbox.arrive(header(7).overtaking(1), None);
        inbox.arrive(header(7), None);
        assert!(inbox.pop(true).is_some());
        assert_eq!([7, 7].map(|seq| post(&mut inbox, seq)), [None, Some(1)]);
        assert!(inbox.posts.is_empty() && inbox.set_aside.is_empty());
    }

    #[test]
    fn each_collective_matches_its_own_messages_in_order() {
        let mut inbox = Inbox::default();
        for seq in [8, 7, 8] {
            assert!(inbox.arrive(header(seq), None).1.is_none());
        }
        let matched = [7, 8, 8, 7].map(|seq| post(&mut inbox, seq));
        assert_eq!(matched, [Some(1), Some(0), Some(2), None]);
        assert!(inbox.arrive(header(8), None).1.is_none());
        assert!(inbox.arrive(header(7), None).1.is_some());
    }

    #[test]
    fn a_payload_counts_as_read_only_after_those_before_it() {
        let mut inbox = Inbox::default();
        for source in [Some(Source::zeroed()), None, Some(Source::zeroed())] {
            inbox.arrive(header(0), source);
        }
        for (number, read) in [(2, 0), (0, 2)] {
            assert!(inbox.pop(false).is_none());
            inbox.get(number).arrived = 100;
            inbox.settle();
            assert_eq!(inbox.read, read);
        }
        assert_eq!(std::iter::from_fn(|| inbox.pop(false)).count(), 3);
    }
}
