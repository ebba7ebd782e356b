//! Sends whose message is the concatenation of several *segments* of host memory.
//!
//! The receiver sees an ordinary message of bytes. The input's blocks are the segments' addresses.
//! The output, which a send does not use, has their places in the message as its blocks.

use std::ptr;

use crate::{Blocks, Op};

impl Op {
    /// Makes `segments` the message of this send of bytes.
    pub fn set_segments(&mut self, segments: &[*const [u8]]) {
        let (mut addresses, mut places, mut count) = (Blocks::default(), Blocks::default(), 0);
        let segments = segments.iter().filter(|it| !it.is_empty());
        addresses.set_ranges(segments.clone().map(|segment| {
            let start = segment.expose_provenance();
            start..start + segment.len()
        }));
        places.set_ranges(segments.map(|segment| {
            count += segment.len();
            count - segment.len()..count
        }));
        (self.count, self.input.blocks, self.output.blocks) =
            (count, Some(addresses), Some(places));
    }

    /// Whether this send has segments.
    #[inline(always)]
    pub fn has_segments(&self) -> bool {
        self.input.blocks.is_some()
    }

    /// The memory of this send's message from byte `start` to the end of that segment. Returns
    /// `None` if no segment has that byte.
    pub fn segment_from(&self, start: usize) -> Option<*const [u8]> {
        let places = self.output.blocks.as_ref()?.ranges();
        let index = places.partition_point(|place| place.end <= start);
        let len = places.get(index)?.end - start;
        let address = self.input.blocks.as_ref()?.ranges().get(index)?.end - len;
        Some(ptr::slice_from_raw_parts(ptr::with_exposed_provenance(address), len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_byte_of_the_message_is_found_in_its_segment() {
        let (text, mut op) = (b"segments", Op::barrier());
        op.set_segments(&[&text[5..], &[], &text[..2], &text[1..2]].map(ptr::from_ref));
        assert_eq!(op.count, 6);
        let expected = [&text[5..], &text[6..], &text[7..], &text[..2], &text[1..2], &text[1..2]];
        for (start, expected) in expected.into_iter().enumerate() {
            assert_eq!(op.segment_from(start), Some(ptr::from_ref(expected)));
        }
        assert_eq!(op.segment_from(6), None);
    }
}
