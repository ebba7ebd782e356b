//! Runs a case on a device.

use comm::{DataType, Device, Stream, permute};
use fastrand::Rng;

use super::Case;
use crate::arrays::Arrays;

impl Case {
    /// Its inputs, and room for its outputs.
    pub fn arrays(&self, device: Device) -> comm::Result<Arrays> {
        Arrays::new(device, self.inputs(), self.expected(), self.skew)
    }

    /// Puts wrong numbers in every map and index.
    pub fn spoil(&self, arrays: &mut Arrays, rng: &mut Rng) -> comm::Result<()> {
        for (name, dtype, mut bytes) in self.inputs().into_iter().filter(|it| it.1 == DataType::I32)
        {
            for entry in bytes.as_chunks_mut().0 {
                let near = [self.rows, self.experts, 0].map(|edge| edge as i32 + rng.i32(-3..=3));
                let wrong = [near, [i32::MIN, i32::MAX, rng.i32(..)]].concat();
                *entry = wrong.get(rng.usize(..12)).map_or(*entry, |wrong| wrong.to_ne_bytes());
            }
            arrays.refill(&[(name, dtype, bytes)])?;
        }
        Ok(())
    }

    /// Runs every operation once.
    pub fn queue(&self, arrays: &Arrays, stream: Stream) -> comm::Result<()> {
        let Case { tokens, experts, top_k, rows, hidden, .. } = *self;
        let (shape, raw) = (self.shape(), |name| arrays.raw(name));
        let [map, chunk_map, by_token, by_row, probs, row_probs, pads] =
            &["map", "chunk_map", "by_token", "by_row", "probs", "row_probs", "pad_offsets"]
                .map(raw);
        macro_rules! run {
            ($task:expr) => {
                $task.on(stream).run()?
            };
            (padded $task:expr) => {
                match self.pad_offsets {
                    Some(_) => run!($task.padded(pads)),
                    None => run!($task),
                }
            };
        }
        let made = &mut raw("made_map");
        match self.is_indexed {
            true => run!(permute::index_map(&raw("topk_idx"), tokens, top_k, experts, rows, made)),
            false => run!(permute::row_id_map(&raw("routing_map"), tokens, experts, made)),
        }

        let [permuted, scales, permuted_scales, summed, collected] =
            &mut ["permuted", "scales", "permuted_scales", "summed", "collected"].map(raw);
        let there = permute::permute(by_token, map, shape, permuted);
        let there = there.scales(scales, self.scale_count, permuted_scales);
        let back = permute::unpermute(by_row, map, shape, summed).probs(row_probs, collected);
        if self.has_probs {
            run!(padded there.probs(probs, &mut raw("permuted_probs")));
            run!(padded back.merging_probs(probs));
        } else {
            run!(padded there);
            run!(padded back);
        }
        let [rows_grad, probs_grad] = &mut ["rows_grad", "probs_grad"].map(raw);
        run!(padded permute::unpermute_backward(by_token, by_row, map, probs, shape, rows_grad, probs_grad));

        let [sizes, order, made] = &mut ["split_sizes", "sorted_idx", "made_chunk_map"].map(raw);
        run!(permute::chunk_map(sizes, order, self.split_sizes.len(), rows, made));
        let [to, to_probs] = &mut ["sorted", "sorted_probs"].map(raw);
        run!(permute::sort_chunks(by_row, chunk_map, rows, hidden, to).probs(row_probs, to_probs));
        let [to, to_probs] = &mut ["unsorted", "unsorted_probs"].map(raw);
        run!(
            permute::unsort_chunks(by_row, chunk_map, rows, hidden, to).probs(row_probs, to_probs)
        );
        Ok(())
    }
}
