//! A call's buffers between guard bytes, and the expected contents of all of them afterwards.

use std::ops::{DerefMut, Range};

use comm::{DataType, Device, DeviceBuffer, HostBuffer, RawBuffer};
use fastrand::Rng;

use super::Checked;
use super::number::{from_bytes, show, to_float};

/// A block repeats after this many elements, so that filling a large one takes only copies. No
/// chunk's length is a multiple of this prime, so a misplaced chunk is still detected.
pub(super) const PERIOD: usize = 1021;

/// Wider than any SIMD register.
const GUARD_BYTES: usize = 128;
const CACHE_LINE: usize = 64;

/// Some elements of a [`Memory`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct View {
    first_byte: usize,
    len: usize,
}

/// One period of a block.
pub(super) struct Pattern {
    pub bytes: Vec<u8>,
    /// How far each element may be off. Empty if its bits must match.
    pub bounds: Vec<f64>,
}

impl Pattern {
    /// Arbitrary bits for a block of `count` elements.
    pub(super) fn noise(dtype: DataType, count: usize, mut rng: Rng) -> Self {
        let mut bytes = vec![0; count.min(PERIOD) * dtype.size()];
        rng.fill(&mut bytes);
        Self { bytes, bounds: Vec::new() }
    }

    fn repeat_in(&self, block: &mut [u8]) {
        for period in block.chunks_mut(self.bytes.len().max(1)) {
            period.copy_from_slice(&self.bytes[..period.len()]);
        }
    }
}

/// Where a call's buffers are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Location {
    /// In host memory, on a rank that has no device.
    Unstated,
    Host,
    Device(Device),
}

pub(super) struct Memory {
    dtype: DataType,
    location: Location,
    /// A copy of `bytes`, from [`Self::upload`] on.
    on_device: Option<DeviceBuffer<u8>>,
    bytes: Box<dyn DerefMut<Target = [u8]> + Send>,
    expected: Vec<u8>,
    buffers: [View; 2],
    inexact: Option<(View, Vec<f64>)>,
}

impl Memory {
    /// Two buffers of `lens` elements. Each starts on a cache line, on an element or, in host
    /// memory, on any byte.
    pub(super) fn new(
        dtype: DataType,
        lens: [usize; 2],
        location: Location,
        rng: &mut Rng,
    ) -> (Self, [View; 2]) {
        let total = (lens[0] + lens[1]) * dtype.size() + 3 * GUARD_BYTES + 4 * CACHE_LINE;
        let expected = vec![rng.u8(..); total];
        // Peers read a `HostBuffer` without a copy. Each rank chooses independently.
        let mut bytes: Box<dyn DerefMut<Target = [u8]> + Send> = if total > 4096 && rng.bool() {
            Box::new(HostBuffer::zeroed(total).expect("there is room"))
        } else {
            Box::new(vec![0; total])
        };
        bytes.copy_from_slice(&expected);
        let mut end = 0;
        let buffers = lens.map(|len| {
            let (base, finest) = match location {
                Location::Device(_) => (0, dtype.size()),
                _ => (bytes.as_ptr().addr(), 1),
            };
            let line = (base + end).next_multiple_of(CACHE_LINE) - base + GUARD_BYTES;
            let grain = super::pick(&[CACHE_LINE, dtype.size(), finest], rng);
            let first_byte = line + rng.usize(..CACHE_LINE) / grain * grain;
            end = first_byte + len * dtype.size();
            View { first_byte, len }
        });
        (
            Self { dtype, location, on_device: None, expected, bytes, buffers, inexact: None },
            buffers,
        )
    }

    pub(super) fn part(&self, view: View, elements: Range<usize>) -> View {
        View {
            first_byte: view.first_byte + elements.start * self.dtype.size(),
            len: elements.len(),
        }
    }

    fn range(&self, view: View) -> Range<usize> {
        view.first_byte..view.first_byte + view.len * self.dtype.size()
    }

    /// Puts an input in `view`, where it must stay unless [`Self::expect`] then says otherwise.
    pub(super) fn fill(&mut self, view: View, pattern: &Pattern) {
        let range = self.range(view);
        pattern.repeat_in(&mut self.bytes[range.clone()]);
        pattern.repeat_in(&mut self.expected[range]);
    }

    pub(super) fn expect(&mut self, view: View, pattern: Pattern) {
        let range = self.range(view);
        pattern.repeat_in(&mut self.expected[range]);
        self.inexact = (!pattern.bounds.is_empty()).then_some((view, pattern.bounds));
    }

    /// Copies the buffers to the device, if they belong there. Call it after the last `fill`.
    pub(super) fn upload(&mut self) -> comm::Result<()> {
        if let Location::Device(device) = self.location {
            self.on_device = Some(DeviceBuffer::from_slice(device, &self.bytes)?);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// This memory is neither used nor dropped while a call has the buffer.
    pub(super) unsafe fn raw_buffer(&mut self, view: View) -> RawBuffer {
        let base =
            self.on_device.as_mut().map_or(self.bytes.as_mut_ptr(), |it| it.as_mut_ptr().cast());
        // SAFETY: views lie within `bytes` and its device copy, and the caller guarantees that
        // nothing else uses them.
        unsafe {
            let buffer =
                RawBuffer::new(base.wrapping_add(view.first_byte).cast(), view.len, self.dtype);
            // Not every runtime can detect host memory.
            if self.location == Location::Host {
                buffer.in_memory(comm::Memory::Host)
            } else {
                buffer
            }
        }
    }

    pub(super) fn check(mut self) -> Checked {
        if let Some(on_device) = &self.on_device {
            self.bytes.copy_from_slice(&on_device.to_vec()?);
        }
        self.accept_rounding();
        if **self.bytes == self.expected {
            return Ok(());
        }
        let mut wrong = (0..self.bytes.len()).filter(|&at| self.bytes[at] != self.expected[at]);
        let first = wrong.next().expect("the bytes differ");
        Err(format!("{}; {} bytes are wrong", self.describe(first), wrong.count() + 1).into())
    }

    fn accept_rounding(&mut self) {
        let Some((view, bounds)) = &self.inexact else { return };
        let (range, size) = (self.range(*view), self.dtype.size());
        let value = |element: &[u8]| to_float(self.dtype, from_bytes(element));
        let pairs =
            self.bytes[range.clone()].chunks(size).zip(self.expected[range].chunks_mut(size));
        for ((found, expected), bound) in pairs.zip(bounds.iter().cycle()) {
            if (value(found) - value(expected)).abs() <= *bound {
                expected.copy_from_slice(found);
            }
        }
    }

    fn describe(&self, byte: usize) -> String {
        let mut buffers = ["input", "output"].into_iter().zip(self.buffers);
        let Some((name, view)) = buffers.find(|&(_, view)| self.range(view).contains(&byte)) else {
            let [input, output] = self.buffers.map(|view| self.range(view));
            return format!(
                "guard byte {byte} was written, beside buffers at {input:?} and {output:?}"
            );
        };
        let index = (byte - view.first_byte) / self.dtype.size();
        let element = self.range(self.part(view, index..index + 1));
        let [found, expected] = [&self.bytes[..], &self.expected]
            .map(|bytes| show(self.dtype, &bytes[element.clone()]));
        format!("{name} element {index} of {} is {found}, but must be {expected}", view.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns what `check` reports after `damage` has modified an input of 1.0s and an output of
    /// 2.0s.
    fn check_after(
        bound: Option<f64>,
        damage: impl FnOnce(&mut [u8], [Range<usize>; 2]),
    ) -> String {
        let (mut memory, views) =
            Memory::new(DataType::F32, [3, 2000], Location::Unstated, &mut Rng::with_seed(1));
        let pattern = |value: f32, bounds| Pattern { bytes: value.to_le_bytes().into(), bounds };
        memory.fill(views[0], &pattern(1.0, Vec::new()));
        memory.fill(views[1], &pattern(2.0, Vec::new()));
        memory.expect(views[1], pattern(2.0, Vec::from_iter(bound)));
        let ranges = views.map(|view| memory.range(view));
        damage(&mut memory.bytes, ranges);
        memory.check().err().map_or("passes".into(), |failure| failure.to_string())
    }

    #[test]
    fn one_wrong_bit_anywhere_fails() {
        assert_eq!(check_after(None, |_, _| ()), "passes");
        let last = check_after(None, |bytes, [_, output]| bytes[output.end - 4] ^= 1);
        assert!(last.starts_with("output element 1999 of 2000 is 2.0000002"), "{last}");
        assert!(
            check_after(None, |bytes, [input, _]| bytes[input.start] ^= 1).starts_with("input")
        );
        assert!(
            check_after(None, |bytes, [_, output]| bytes[output.end] ^= 1).starts_with("guard")
        );
    }

    #[test]
    fn a_bound_forgives_only_what_lies_within_it() {
        let off_by =
            |ulps| check_after(Some(3e-7), |bytes, [_, output]| bytes[output.start] = ulps);
        assert_eq!(off_by(1), "passes");
        assert!(off_by(2).starts_with("output element 0 "));
    }
}
