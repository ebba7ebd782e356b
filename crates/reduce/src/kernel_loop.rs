//! The loop of every kernel, and its three steps: load, combine and store.
//!
//! The loop handles one *tile* at a time: an array of lanes that stays in vector registers while
//! every input is reduced into it. All that it calls is inlined, so as to be compiled for the
//! instruction set of its caller, [`Isa::reduce`].

use bytemuck::{Pod, Zeroable};

use crate::isa::Isa;

/// From this size, a kernel with few inputs works on both halves of them in turn. The hardware
/// prefetcher then follows two streams, and has more cache misses in flight. That reads another
/// core's cache up to a quarter faster.
const MIN_SPLIT_BYTES: usize = 12 << 10;

/// Brings values from memory into the type that they are combined in.
pub(crate) trait Load {
    type Stored: Pod;
    type Lane: Pod;

    fn load<const N: usize>(isa: impl Isa, values: [Self::Stored; N]) -> [Self::Lane; N];
}

/// Combines the result so far with the next input.
pub(crate) trait Operator<Lane> {
    fn combine(left: Lane, right: Lane) -> Lane;
}

/// Turns results into values for memory.
pub(crate) trait Store<Lane> {
    type Stored: Pod;
    /// Whether the lanes are floats, or become floats on their way out.
    const USES_FLOATS: bool;

    fn store<const N: usize>(isa: impl Isa, lanes: [Lane; N], ranks: u32) -> [Self::Stored; N];
}

/// How a kernel stores its results.
#[derive(Clone, Copy)]
pub(crate) struct StoreOptions {
    /// What an average is divided by.
    pub ranks: u32,
    /// Whether to use non-temporal stores. The output then starts on a cache line.
    pub non_temporal: bool,
}

/// Like [`array::map`], which is not always inlined.
#[inline(always)]
pub(crate) fn map<A: Copy, B: Pod, const N: usize>(from: [A; N], f: impl Fn(A) -> B) -> [B; N] {
    let mut to = [Zeroable::zeroed(); N];
    for lane in 0..N {
        to[lane] = f(from[lane]);
    }
    to
}

/// The body of [`Kernel::run`](crate::Kernel::run), with the same safety requirements.
#[inline(always)]
pub(crate) unsafe fn reduce<I: Isa, L: Load, O: Operator<L::Lane>, S: Store<L::Lane>>(
    isa: I,
    output: *mut u8,
    inputs: &[*const u8],
    count: usize,
    options: StoreOptions,
) {
    let StoreOptions { ranks, non_temporal } = options;
    let Some((&first, rest)) = inputs.split_first() else { return };
    let is_split = inputs.len() <= 2 && count >= MIN_SPLIT_BYTES / size_of::<L::Stored>();
    let mut done = 0;
    // An array's length cannot be computed from generic types, but it can be picked.
    macro_rules! reduce_tiles {
        ($is_main:literal, $lanes:expr, one of $($n:literal)*) => {
            match const { $lanes } {
                $($n => for at in tile_starts::<$n>(&mut done, count, $is_main && is_split) {
                    // SAFETY: the tile ends within `count`, and `Kernel::run` requires that many
                    // values in every buffer. It is read in full before it is written, so `output`
                    // may be an input. Main tiles start at multiples of their size, and a
                    // non-temporal output starts on a cache line.
                    unsafe {
                        let lanes = reduce_tile::<L, O, $n>(isa, first, rest, at);
                        let address = output.cast::<S::Stored>().add(at).cast::<[S::Stored; $n]>();
                        let values = S::store(isa, lanes, ranks);
                        if $is_main && non_temporal {
                            isa.write_non_temporal(address, values);
                        } else {
                            address.write_unaligned(values);
                        }
                    }
                })*
                _ => unreachable!("sizes are powers of two, up to 16"),
            }
        };
    }
    reduce_tiles!(true, tile_lanes::<L>(I::VECTOR_BYTES), one of 4 8 16 32 64 128 256);
    reduce_tiles!(false, 16 / size_of::<L::Stored>(), one of 1 2 4 8 16);
    reduce_tiles!(false, 1, one of 1);
}

/// The starts of all whole tiles from `done` to `count`, past which it moves `done`. They ascend, or
/// if `is_split` they alternate between the two halves.
#[inline(always)]
fn tile_starts<const N: usize>(
    done: &mut usize,
    count: usize,
    is_split: bool,
) -> impl Iterator<Item = usize> + use<N> {
    let (mut at, tiles) = (*done, (count - *done) / N);
    let (mut next, step) = if is_split { (at + tiles.div_ceil(2) * N, N) } else { (at + N, 2 * N) };
    *done += tiles * N;
    (0..tiles).map(
        #[inline(always)]
        move |_| {
            let start = at;
            (at, next) = (next, at + step);
            start
        },
    )
}

/// A full tile reads four vectors from each input, unless widening them would take more than
/// eight registers.
const fn tile_lanes<L: Load>(vector_bytes: usize) -> usize {
    let read = 4 * vector_bytes / size_of::<L::Stored>();
    let held = 8 * vector_bytes / size_of::<L::Lane>();
    if read < held { read } else { held }
}

/// Reduces the `N` values from index `at`, which every input must have.
#[inline(always)]
unsafe fn reduce_tile<L: Load, O: Operator<L::Lane>, const N: usize>(
    isa: impl Isa,
    first: *const u8,
    rest: &[*const u8],
    at: usize,
) -> [L::Lane; N] {
    // SAFETY: every input has `N` values from index `at`, as this function requires, and any bits
    // are a valid `Pod`.
    let read = |input: *const u8| unsafe {
        input.cast::<L::Stored>().add(at).cast::<[L::Stored; N]>().read_unaligned()
    };
    let mut lanes = L::load(isa, read(first));
    for &input in rest {
        keep_loop_rolled();
        let next = L::load(isa, read(input));
        for lane in 0..N {
            lanes[lane] = O::combine(lanes[lane], next[lane]);
        }
    }
    lanes
}

/// Stops the compiler from unrolling or vectorising across inputs, which costs code and time.
#[inline(always)]
fn keep_loop_rolled() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}
