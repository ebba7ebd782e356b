//! Times a prefill against a copy within the device. Bytes are those read plus those written.

use std::time::Instant;

use comm::permute::{self, Shape};
use comm::{Device, DeviceBuffer, bf16};
use cudarc::driver::result::memcpy_dtod_async;
use fastrand::Rng;

use crate::Checked;
use crate::gpu::Gpu;

const TOKENS: usize = 4096;
const HIDDEN: usize = 7168;
const TOP_K: usize = 8;
const EXPERTS: usize = 256;
const ROWS: usize = TOKENS * TOP_K;
const ALIGNMENT: usize = 16;

/// The median of five means, in seconds.
fn time(gpu: &Gpu, mut call: impl FnMut() -> Checked) -> Checked<f64> {
    const CALLS: u32 = 50;
    let mut batch = || -> Checked<_> {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        gpu.stream.synchronize()?;
        Ok(start.elapsed() / CALLS)
    };
    batch()?;
    let mut times = (0..5).map(|_| batch()).collect::<Checked<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[2].as_secs_f64())
}

pub(crate) fn report(device: Device, gpu: &Gpu) -> Checked {
    let (rng, stream) = (&mut Rng::with_seed(0), gpu.stream());
    let (mut mask, mut topk_idx, mut counts) =
        (vec![0_u8; TOKENS * EXPERTS], Vec::new(), [0_usize; EXPERTS]);
    for line in mask.chunks_mut(EXPERTS) {
        for expert in rng.choose_multiple(0..EXPERTS, TOP_K) {
            line[expert] = 1;
            counts[expert] += 1;
            topk_idx.push(expert as i32);
        }
    }
    let mut padding = 0;
    let pads = counts.map(|count| {
        let offset = padding as i32;
        padding += count.next_multiple_of(ALIGNMENT) - count;
        offset
    });
    let [masked, padded] =
        [ROWS, ROWS + padding].map(|rows| Shape::masked(TOKENS, EXPERTS, rows, HIDDEN));
    let indexed = Shape::indexed(TOKENS, TOP_K, ROWS, HIDDEN);

    let values = Vec::from_iter((0..(ROWS + padding) * HIDDEN).map(|_| bf16::from_f32(rng.f32())));
    let tokens = &mut DeviceBuffer::from_slice(device, &values[..TOKENS * HIDDEN])?;
    let [rows, spare] = &mut [
        DeviceBuffer::from_slice(device, &values)?,
        DeviceBuffer::from_slice(device, &values)?,
    ];
    let (mask, pads) =
        (&DeviceBuffer::from_slice(device, &mask)?, &DeviceBuffer::from_slice(device, &pads)?);
    let topk_idx = &DeviceBuffer::from_slice(device, &topk_idx)?;
    let probs = &DeviceBuffer::from_slice(device, &vec![0.125_f32; TOKENS * EXPERTS])?;
    let probs_grad = &mut DeviceBuffer::<f32>::zeroed(device, TOKENS * EXPERTS)?;
    let map = &mut DeviceBuffer::<i32>::zeroed(device, masked.map_len())?;
    let index = &mut DeviceBuffer::<i32>::zeroed(device, ROWS)?;

    let row_bytes = HIDDEN * size_of::<bf16>();
    let (to, from) = (spare.as_mut_ptr().addr() as u64, rows.as_mut_ptr().addr() as u64);
    // SAFETY: both hold that many bytes, and dropping them waits for the stream.
    let copy =
        || Ok(unsafe { memcpy_dtod_async(to, from, ROWS * row_bytes, gpu.stream.cu_stream()) }?);
    let copy_rate = (2 * ROWS * row_bytes) as f64 / time(gpu, copy)?;
    println!("{}, copy: {:.0} GB/s", gpu.stream.context().name()?, copy_rate / 1e9);
    macro_rules! measure {
        ($name:literal, $task:expr $(, $rows:expr)?) => {
            let seconds = time(gpu, || Ok($task.on(stream).run()?))?;
            print!("{}: {:.1} us", $name, seconds * 1e6);
            $(
                let rate = ($rows * row_bytes) as f64 / seconds;
                print!(", {:.0} GB/s, {:.0}% of the copy", rate / 1e9, rate / copy_rate * 100.0);
            )?
            println!();
        };
    }
    let moved = TOKENS + ROWS;
    measure!("row id map", permute::row_id_map(mask, TOKENS, EXPERTS, map));
    measure!("index map", permute::index_map(topk_idx, TOKENS, TOP_K, EXPERTS, ROWS, index));
    measure!("permute", permute::permute(tokens, map, masked, spare), moved);
    measure!(
        "permute, padded",
        permute::permute(tokens, map, padded, spare).padded(pads),
        moved + padding
    );
    measure!("permute, index form", permute::permute(tokens, index, indexed, spare), moved);
    measure!(
        "unpermute",
        permute::unpermute(rows, map, masked, tokens).merging_probs(probs),
        moved
    );
    measure!("unpermute, index form", permute::unpermute(rows, index, indexed, tokens), moved);
    measure!(
        "backward",
        permute::unpermute_backward(tokens, rows, map, probs, masked, spare, probs_grad),
        moved + ROWS
    );
    measure!("sort", permute::sort_chunks(rows, index, ROWS, HIDDEN, spare), 2 * ROWS);
    measure!("unsort", permute::unsort_chunks(rows, index, ROWS, HIDDEN, spare), 2 * ROWS);
    Ok(())
}
