//! Prints how fast the kernels read their inputs, for every type and operator.
//!
//! `cargo bench -p iccl-reduce -- [INPUTS [BYTES]]` reduces 2 inputs of 65536 bytes each unless
//! told otherwise. `INFINICCL_SIMD` limits the instruction set.

#![allow(clippy::print_stdout, reason = "this is a program")]

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use iccl_core::{DataType, MAX_RANKS, ReduceOp, Settings};
use iccl_reduce::{Form, Kernels};

const CACHE_LINE: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    let mut numbers = std::env::args().skip(1).filter(|arg| arg != "--bench");
    let ranks: usize = numbers.next().map_or(Ok(2), |arg| arg.parse())?;
    let bytes: usize = numbers.next().map_or(Ok(65536), |arg| arg.parse())?;
    if !(1..=MAX_RANKS).contains(&ranks) || !(16..=1 << 30).contains(&bytes) {
        return Err(format!("INPUTS goes from 1 to {MAX_RANKS}, and BYTES from 16 to 2^30").into());
    }
    let kernels = Kernels::detect(Settings::from_env()?.simd);

    let stride = bytes.next_multiple_of(CACHE_LINE);
    // In every floating-point type these bytes are near 1, so products stay clear of subnormals.
    let mut memory = vec![0x3f_u8; (ranks + 1) * stride + CACHE_LINE];
    let start = memory.as_ptr().align_offset(CACHE_LINE);
    let (output, inputs) = memory[start..].split_at_mut(stride);
    let inputs: Vec<_> = inputs.chunks_exact(stride).take(ranks).map(<[u8]>::as_ptr).collect();
    let mut seconds = |dtype, op, count| {
        let kernel = kernels.get(dtype, op, Form::Element, Form::Element);
        // SAFETY: the buffers are disjoint, and `count` elements never exceed their `bytes`.
        best_seconds(|| unsafe {
            kernel.run(output.as_mut_ptr(), black_box(&inputs), count, ranks)
        })
    };

    println!(
        "{:?}, {ranks} inputs: GB/s read from {bytes} bytes each (ns for 2 elements)",
        kernels.simd()
    );
    println!(
        "      {}",
        ReduceOp::ALL.iter().map(|op| format!("{op:>8}{:8}", "")).collect::<String>()
    );
    for &dtype in DataType::ALL {
        print!("{dtype:6}");
        for &op in ReduceOp::ALL {
            let rate = (ranks * bytes) as f64 / seconds(dtype, op, bytes / dtype.size());
            print!("{:8.1} ({:5.1})", rate / 1e9, seconds(dtype, op, 2) * 1e9);
        }
        println!();
    }
    Ok(())
}

/// The time of one call, in the fastest of several batches.
fn best_seconds(mut call: impl FnMut()) -> f64 {
    let mut time = |calls: u32| {
        let start = Instant::now();
        for _ in 0..calls {
            call();
        }
        start.elapsed()
    };
    let mut calls = 1;
    while time(calls) < Duration::from_micros(200) {
        calls *= 2;
    }
    (0..20).map(|_| time(calls).as_secs_f64()).fold(f64::INFINITY, f64::min) / f64::from(calls)
}
