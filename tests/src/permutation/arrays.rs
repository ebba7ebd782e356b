//! A case's arrays on a device, each between guards that show a stray write.

use std::collections::BTreeMap;

use comm::{DataType, Device, DeviceBuffer, Memory, RawBuffer, Stream, permute};
use fastrand::Rng;

use super::Case;
use super::reference::Named;
use crate::conformance::Failure;

const GUARD: usize = 4096;
const UNTOUCHED: u8 = 0x5a;

pub(super) struct Guarded {
    buffer: DeviceBuffer<u8>,
    pub address: *mut u8,
    start: usize,
    len: usize,
    dtype: DataType,
}

impl Guarded {
    pub(super) fn new(
        device: Device,
        dtype: DataType,
        bytes: &[u8],
        skew: usize,
    ) -> comm::Result<Self> {
        let start = GUARD + skew * dtype.size();
        let all = [&vec![UNTOUCHED; start], bytes, &[UNTOUCHED; GUARD]].concat();
        let mut buffer = DeviceBuffer::from_slice(device, &all)?;
        let address = buffer.as_mut_ptr().cast::<u8>().wrapping_add(start);
        Ok(Self { buffer, address, start, len: bytes.len(), dtype })
    }

    fn write(&mut self, bytes: &[u8]) -> comm::Result<()> {
        self.buffer.copy_from_slice(
            &[&vec![UNTOUCHED; self.start], bytes, &[UNTOUCHED; GUARD]].concat(),
        )?;
        self.address = self.buffer.as_mut_ptr().cast::<u8>().wrapping_add(self.start);
        Ok(())
    }

    fn read(&self, name: &str) -> Result<Vec<u8>, Failure> {
        let mut guards = self.buffer.to_vec()?;
        let bytes = guards.drain(self.start..self.start + self.len).collect();
        let is_intact = guards.iter().all(|&byte| byte == UNTOUCHED);
        if is_intact {
            Ok(bytes)
        } else {
            Err(format!("something was written beside {name}").into())
        }
    }

    pub(super) fn expect(&self, name: &str, wanted: &[u8]) -> Result<(), Failure> {
        let (found, size) = (self.read(name)?, self.dtype.size());
        match found.chunks(size).zip(wanted.chunks(size)).enumerate().find(|(_, (a, b))| a != b) {
            Some((at, (a, b))) => Err(format!("{name}[{at}] is {a:02x?}, not {b:02x?}").into()),
            None => Ok(()),
        }
    }
}

/// The inputs and outputs of a case.
pub struct Arrays(BTreeMap<&'static str, Guarded>);

impl Arrays {
    /// The inputs of `case`, and outputs that hold no zeros.
    pub fn new(device: Device, case: &Case) -> comm::Result<Self> {
        let blank = |(name, dtype, bytes): Named| (name, dtype, vec![UNTOUCHED; bytes.len()]);
        let all = case.inputs().into_iter().chain(case.expected().into_iter().map(blank));
        let place = |(name, dtype, bytes): Named| {
            Ok((name, Guarded::new(device, dtype, &bytes, case.skew)?))
        };
        all.map(place).collect::<comm::Result<_>>().map(Self)
    }

    /// Replaces the inputs with those of a case of the same sizes.
    pub fn refill(&mut self, case: &Case) -> comm::Result<()> {
        case.inputs()
            .iter()
            .try_for_each(|(name, _, bytes)| self.0.get_mut(name).unwrap().write(bytes))
    }

    /// Puts wrong numbers in every map and index.
    pub fn spoil(&mut self, case: &Case, rng: &mut Rng) -> comm::Result<()> {
        for (name, _, mut bytes) in case.inputs().into_iter().filter(|it| it.1 == DataType::I32) {
            for entry in bytes.as_chunks_mut().0 {
                let near = [case.rows, case.experts, 0].map(|edge| edge as i32 + rng.i32(-3..=3));
                let wrong = [near, [i32::MIN, i32::MAX, rng.i32(..)]].concat();
                *entry = wrong.get(rng.usize(..12)).map_or(*entry, |wrong| wrong.to_ne_bytes());
            }
            self.0.get_mut(name).unwrap().write(&bytes)?;
        }
        Ok(())
    }

    fn raw(&self, name: &str) -> RawBuffer {
        let Guarded { ref buffer, address, len, dtype, .. } = self.0[name];
        // SAFETY: the array is that long, and reading or dropping it waits for the device.
        let raw = unsafe { RawBuffer::new(address.cast(), len / dtype.size(), dtype) };
        // SAFETY: that is where the CPU's buffers are.
        if buffer.device() == Device::CPU { unsafe { raw.in_memory(Memory::Host) } } else { raw }
    }

    /// Runs every operation once.
    pub fn queue(&self, case: &Case, stream: Stream) -> comm::Result<()> {
        let Case { tokens, experts, top_k, rows, hidden, .. } = *case;
        let (shape, raw) = (case.shape(), |name| self.raw(name));
        let [map, chunk_map, by_token, by_row, probs, row_probs, pads] =
            &["map", "chunk_map", "by_token", "by_row", "probs", "row_probs", "pad_offsets"]
                .map(raw);
        macro_rules! run {
            ($task:expr) => {
                $task.on(stream).run()?
            };
            (padded $task:expr) => {
                match case.pad_offsets {
                    Some(_) => run!($task.padded(pads)),
                    None => run!($task),
                }
            };
        }
        let made = &mut raw("made_map");
        match case.is_indexed {
            true => run!(permute::index_map(&raw("topk_idx"), tokens, top_k, experts, rows, made)),
            false => run!(permute::row_id_map(&raw("routing_map"), tokens, experts, made)),
        }

        let [permuted, scales, permuted_scales, summed, collected] =
            &mut ["permuted", "scales", "permuted_scales", "summed", "collected"].map(raw);
        let there = permute::permute(by_token, map, shape, permuted);
        let there = there.scales(scales, case.scale_count, permuted_scales);
        let back = permute::unpermute(by_row, map, shape, summed).probs(row_probs, collected);
        if case.has_probs {
            run!(padded there.probs(probs, &mut raw("permuted_probs")));
            run!(padded back.merging_probs(probs));
        } else {
            run!(padded there);
            run!(padded back);
        }
        let [rows_grad, probs_grad] = &mut ["rows_grad", "probs_grad"].map(raw);
        run!(padded permute::unpermute_backward(by_token, by_row, map, probs, shape, rows_grad, probs_grad));

        let [sizes, order, made] = &mut ["split_sizes", "sorted_idx", "made_chunk_map"].map(raw);
        run!(permute::chunk_map(sizes, order, case.split_sizes.len(), rows, made));
        let [to, to_probs] = &mut ["sorted", "sorted_probs"].map(raw);
        run!(permute::sort_chunks(by_row, chunk_map, rows, hidden, to).probs(row_probs, to_probs));
        let [to, to_probs] = &mut ["unsorted", "unsorted_probs"].map(raw);
        run!(
            permute::unsort_chunks(by_row, chunk_map, rows, hidden, to).probs(row_probs, to_probs)
        );
        Ok(())
    }

    /// Checks that all guards are intact, and that these arrays hold these bytes.
    pub fn expect(&self, wanted: &[Named]) -> Result<(), Failure> {
        self.0.iter().try_for_each(|(name, array)| array.read(name).map(drop))?;
        wanted.iter().try_for_each(|(name, _, bytes)| self.0[name].expect(name, bytes))
    }
}
