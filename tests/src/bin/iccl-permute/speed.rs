//! Times each operation against a copy within the device. Bytes are those read plus those written.

use std::time::Instant;

use comm::permute::{self, Shape};
use comm::{Device, DeviceBuffer, bf16};
use cudarc::driver::result::memcpy_dtod_async;
use fastrand::Rng;

use crate::Checked;
use crate::gpu::Gpu;

const TOP_K: usize = 8;
const EXPERTS: usize = 256;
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

pub(crate) fn report(device: Device, gpu: &Gpu, tokens: usize, hidden: usize) -> Checked {
    let rows = tokens * TOP_K;
    let (rng, stream) = (&mut Rng::with_seed(0), gpu.stream());
    let (mut mask, mut topk_idx, mut counts) =
        (vec![0_u8; tokens * EXPERTS], Vec::new(), [0_usize; EXPERTS]);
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
        [rows, rows + padding].map(|rows| Shape::masked(tokens, EXPERTS, rows, hidden));
    let indexed = Shape::indexed(tokens, TOP_K, rows, hidden);

    let values = Vec::from_iter((0..(rows + padding) * hidden).map(|_| bf16::from_f32(rng.f32())));
    let by_token = &mut DeviceBuffer::from_slice(device, &values[..tokens * hidden])?;
    let [by_row, spare] = &mut [
        DeviceBuffer::from_slice(device, &values)?,
        DeviceBuffer::from_slice(device, &values)?,
    ];
    let (mask, pads) =
        (&DeviceBuffer::from_slice(device, &mask)?, &DeviceBuffer::from_slice(device, &pads)?);
    let topk_idx = &DeviceBuffer::from_slice(device, &topk_idx)?;
    let probs = &DeviceBuffer::from_slice(device, &vec![0.125_f32; tokens * EXPERTS])?;
    let probs_grad = &mut DeviceBuffer::<f32>::zeroed(device, tokens * EXPERTS)?;
    let map = &mut DeviceBuffer::<i32>::zeroed(device, masked.map_len())?;
    let index = &mut DeviceBuffer::<i32>::zeroed(device, rows)?;

    let row_bytes = hidden * size_of::<bf16>();
    let (to, from) = (spare.as_mut_ptr().addr() as u64, by_row.as_mut_ptr().addr() as u64);
    // SAFETY: both hold that many bytes, and dropping them waits for the stream.
    let copy =
        || Ok(unsafe { memcpy_dtod_async(to, from, rows * row_bytes, gpu.stream.cu_stream()) }?);
    let copy_rate = (2 * rows * row_bytes) as f64 / time(gpu, copy)?;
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
    let moved = tokens + rows;
    measure!("row id map", permute::row_id_map(mask, tokens, EXPERTS, map));
    measure!("index map", permute::index_map(topk_idx, tokens, TOP_K, EXPERTS, rows, index));
    measure!("permute", permute::permute(by_token, map, masked, spare), moved);
    measure!(
        "permute, padded",
        permute::permute(by_token, map, padded, spare).padded(pads),
        moved + padding
    );
    measure!("permute, index form", permute::permute(by_token, index, indexed, spare), moved);
    measure!(
        "unpermute",
        permute::unpermute(by_row, map, masked, by_token).merging_probs(probs),
        moved
    );
    measure!("unpermute, index form", permute::unpermute(by_row, index, indexed, by_token), moved);
    measure!(
        "backward",
        permute::unpermute_backward(by_token, by_row, map, probs, masked, spare, probs_grad),
        moved + rows
    );
    measure!("sort", permute::sort_chunks(by_row, index, rows, hidden, spare), 2 * rows);
    measure!("unsort", permute::unsort_chunks(by_row, index, rows, hidden, spare), 2 * rows);
    index.copy_from_slice(&vec![-2; rows])?;
    measure!("permute, poisoned", permute::permute(by_token, index, indexed, spare));
    Ok(())
}
