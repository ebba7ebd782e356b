//! Memory for the messages that a link has to hold.

use super::Header;

/// The shortest payload that a chunk has room for. Each class has twice the last one's.
const LEAST_PAYLOAD: usize = 128;

/// The most bytes that are kept for reuse.
const MOST_KEPT: usize = 8 << 20;

const HEADER: usize = size_of::<Header>();

/// A header and then a payload, at an address that stays put.
pub struct Chunk(Vec<u8>);

impl Chunk {
    /// Where the header starts.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// Fills in a message, and returns its bytes.
    #[inline]
    pub fn write(&mut self, header: &Header, payload: &[u8]) -> &[u8] {
        self.prepare(header).copy_from_slice(payload);
        self.message()
    }

    /// Fills in a header, and returns the room for its payload.
    #[inline]
    pub fn prepare(&mut self, header: &Header) -> &mut [u8] {
        let (room, rest) = self.0.split_at_mut(HEADER);
        room.copy_from_slice(bytemuck::bytes_of(header));
        &mut rest[..header.len as usize]
    }

    /// The header and the payload together.
    #[inline]
    pub fn message(&self) -> &[u8] {
        &self.0[..HEADER + self.header().len as usize]
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> Header {
        bytemuck::pod_read_unaligned(&self.0[..HEADER])
    }

    /// The payload.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.0[HEADER..][..self.header().len as usize]
    }
}

/// Memory that a [`Pool`] can keep.
pub trait Pooled {
    /// Fresh memory for a payload of `room` bytes, which is a power of two.
    fn with_room(room: usize) -> Self;

    /// What it was made with.
    fn room(&self) -> usize;
}

impl Pooled for Chunk {
    fn with_room(room: usize) -> Self {
        Self(vec![0; HEADER + room])
    }

    #[inline]
    fn room(&self) -> usize {
        self.0.len() - HEADER
    }
}

/// Chunks that are not in use, by class.
pub struct Pool<T = Chunk> {
    classes: Vec<Vec<T>>,
    kept: usize,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self { classes: Vec::new(), kept: 0 }
    }
}

impl<T: Pooled> Pool<T> {
    /// A chunk with room for a payload of `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> T {
        let room = len.max(LEAST_PAYLOAD).next_power_of_two();
        let spare = self.classes.get_mut(class(room)).and_then(Vec::pop);
        self.kept -= spare.as_ref().map_or(0, T::room);
        spare.unwrap_or_else(|| T::with_room(room))
    }

    /// Keeps `chunk` for reuse, if there is room.
    #[inline]
    pub fn put(&mut self, chunk: T) {
        let (room, class) = (chunk.room(), class(chunk.room()));
        if self.kept + room > MOST_KEPT {
            // The sizes in use have changed, so the others make way.
            let others = self.classes.iter_mut().enumerate().filter(|(other, _)| *other != class);
            let dropped = others.flat_map(|(_, chunks)| chunks.drain(..));
            self.kept -= dropped.map(|chunk| chunk.room()).sum::<usize>();
            if self.kept + room > MOST_KEPT {
                return;
            }
        }
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Vec::new);
        }
        self.kept += room;
        self.classes[class].push(chunk);
    }
}

#[inline]
fn class(room: usize) -> usize {
    (room / LEAST_PAYLOAD).ilog2() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_is_used_again_for_any_length_of_its_class() {
        let mut pool = Pool::<Chunk>::default();
        let mut chunk = pool.take(1024);
        let address = chunk.as_mut_ptr();
        pool.put(chunk);
        assert_ne!(pool.take(1025).as_mut_ptr(), address);
        assert_eq!(pool.take(513).as_mut_ptr(), address);
    }

    #[test]
    fn a_full_pool_drops_the_other_classes_first() {
        let mut pool = Pool::<Chunk>::default();
        for len in [1 << 16, 1 << 18] {
            let chunks: Vec<_> = (0..200).map(|_| pool.take(len)).collect();
            chunks.into_iter().for_each(|chunk| pool.put(chunk));
            assert!(pool.kept <= MOST_KEPT);
            assert_eq!(pool.classes[class(len)].len(), MOST_KEPT / len);
        }
    }
}
