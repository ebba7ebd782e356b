//! Averages: sums that cannot overflow, and their division by the number of ranks.
//!
//! No CPU divides vectors of integers, so that is done in floating point, and still exactly.

use std::marker::PhantomData;
use std::ops::Div;

use bytemuck::{Pod, Zeroable};

use crate::format::{load, store, verbatim};
use crate::isa::Isa;
use crate::kernel_loop::{Load, Operator, Store, map};
use crate::operator::{Sum, operator};

const _: () = assert!(iccl_core::MAX_RANKS <= 1 << 16, "the bounds in this module rest on it");

/// Divides a floating-point sum, then stores it as `S` does.
pub(crate) struct Divided<S>(PhantomData<S>);

pub(crate) trait Float: Pod + Div<Output = Self> + From<f32> {}
impl Float for f32 {}
impl Float for f64 {}

impl<F: Float, S: Store<F>> Store<F> for Divided<S> {
    type Stored = S::Stored;
    const USES_FLOATS: bool = true;

    #[inline(always)]
    fn store<const N: usize>(isa: impl Isa, sums: [F; N], ranks: u32) -> [S::Stored; N] {
        S::store(isa, map(sums, |sum| sum / F::from(ranks as f32)), ranks)
    }
}

/// The integer `T`, widened when it is loaded and divided when it is stored. Sums are kept in
/// unsigned lanes, as two's complement, so that both signs share the kernels that only add.
pub(crate) struct Mean<T>(PhantomData<T>);

load!(Mean<i8>, |value: i8| -> u32 { value as u32 });
load!(Mean<u8>, |value: u8| -> u32 { value.into() });
load!(Mean<i16>, |value: i16| -> u32 { value as u32 });
load!(Mean<u16>, |value: u16| -> u32 { value.into() });
load!(Mean<i32>, |value: i32| -> u64 { value as u64 });
load!(Mean<u32>, |value: u32| -> u64 { value.into() });
load!(Mean<i64>, |value: i64| -> WideSum {
    WideSum { wrapped: value as u64, high: (value >> 32) as u64 }
});
load!(Mean<u64>, |value: u64| -> WideSum { WideSum { wrapped: value, high: value >> 32 } });

store!(Mean<i8>, floats: true, |sum: u32, ranks| -> u8 { byte_mean(sum, ranks) });
store!(Mean<i16>, floats: true, |sum: u32, ranks| -> u16 {
    let sum = f64::from(sum as i32);
    quotient(sum, ranks, sum) as u16
});
store!(Mean<u16>, floats: true, |sum: u32, ranks| -> u16 { quotient(to_float(sum.into()), ranks, 1.0) as u16 });
store!(Mean<i32>, floats: true, |sum: u64, ranks| -> u32 {
    let sum = to_float(sum);
    quotient(sum, ranks, sum) as u32
});
store!(Mean<i64>, floats: true, |sum: WideSum, ranks| -> u64 { sum.mean(ranks) });

/// Divides a sum that has wrapped: `L` widens it as it would one element, and `S` divides that.
pub(crate) struct Wrapped<L, S>(PhantomData<(L, S)>);

impl<Bits: Pod, L: Load, S: Store<L::Lane>> Store<Bits> for Wrapped<L, S> {
    type Stored = S::Stored;
    const USES_FLOATS: bool = true;

    #[inline(always)]
    fn store<const N: usize>(isa: impl Isa, sums: [Bits; N], ranks: u32) -> [S::Stored; N] {
        S::store(isa, L::load(isa, map(sums, bytemuck::cast)), ranks)
    }
}

/// A sum of bytes has at most 24 bits, so `f32` holds it. A mean that is no integer is at least
/// 2^-16 from one, and `f32` resolves that below 256, so rounding never carries it there.
#[inline(always)]
fn byte_mean(sum: u32, ranks: u32) -> u8 {
    let mean = sum as i32 as f32 / ranks as f32;
    // Only a corrupt sum is out of bounds. `as` would check that too, but is not vectorised.
    let mean = if mean > -256.0 { mean } else { -256.0 };
    let mean = if mean < 256.0 { mean } else { 256.0 };
    // SAFETY: the comparisons above leave neither NaN nor anything beyond ±256.
    unsafe { mean.to_int_unchecked::<i32>() as u8 }
}

/// Floats near this one are 1 apart, so adding it rounds a number within ±2^51 to an integer, and
/// leaves that in the low bits. Before AVX-512, x86 has no other way to convert 64-bit lanes.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// Converts a two's complement integer within ±2^51.
#[inline(always)]
fn to_float(integer: u64) -> f64 {
    f64::from_bits(integer.wrapping_add(ROUNDER.to_bits())) - ROUNDER
}

/// The nearest integer to a number within ±2^51, as two's complement.
#[inline(always)]
fn to_integer(float: f64) -> u64 {
    (float + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits())
}

/// Divides an integer, rounding down if `sign` is positive and up if it is negative.
///
/// Taking the middle remainder off the dividend puts the wanted integer nearest to the quotient,
/// with a margin of 1 / (2 × ranks), at least 2^-17. Multiplying by the reciprocal errs by less
/// than 2^-18 while the quotient is within ±2^33.
#[inline(always)]
fn quotient(dividend: f64, ranks: u32, sign: f64) -> u64 {
    let ranks = f64::from(ranks);
    let middle_remainder = (ranks - 1.0) / 2.0;
    to_integer((dividend - middle_remainder.copysign(sign)) * ranks.recip())
}

/// A sum of 64-bit integers, in two parts that need no carry between them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WideSum {
    /// The sum modulo 2^64.
    wrapped: u64,
    /// The sum of the high 32 bits.
    high: u64,
}

verbatim!(WideSum);
operator!(Sum, for WideSum, |a, b| WideSum {
    wrapped: a.wrapped.wrapping_add(b.wrapped),
    high: a.high.wrapping_add(b.high),
});

impl WideSum {
    /// Long division with two digits of 32 bits. The first need only be close, as the second
    /// makes up for it.
    #[inline(always)]
    fn mean(self, ranks: u32) -> u64 {
        const BASE: f64 = (1u64 << 32) as f64;
        let high = to_float(self.high);
        let low = to_float(self.wrapped.wrapping_sub(self.high << 32));
        let first = to_integer(high * f64::from(ranks).recip());
        let remainder = high - to_float(first) * f64::from(ranks);
        let second = quotient(remainder * BASE + low, ranks, high * BASE + low);
        (first << 32).wrapping_add(second)
    }
}
