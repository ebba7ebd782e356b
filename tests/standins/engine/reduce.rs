//! The kernels `iccl_fold` and `iccl_fill`, written from the contracts in
//! `crates/device/kernels/reduce.cu`.

use std::sync::Arc;

use crate::argument::Argument;
use crate::error::{ApiError, Outcome, VALUE, crash, require};
use crate::memory::Span;
use crate::number::{Bf16, E4M3, E5M2, Element, F16, Op, Type, Wide, for_type};
use crate::queue::Work;
use crate::state::State;

const ALIGN: usize = 16;
/// The elements that are reduced at a time.
const BATCH_LEN: usize = 1 << 12;

/// The values of the indexed types, whose numbers follow those of [`Type::ALL`].
const INDEXED: [Type; 4] = [Type::I32, Type::I64, Type::F32, Type::F64];
/// The bitwise operators, whose numbers follow that of the average that wraps.
const BITWISE: [fn(u8, u8) -> u8; 3] = [|a, b| a & b, |a, b| a | b, |a, b| a ^ b];

struct Job {
    out: Span,
    parts: Vec<Span>,
    order: Option<Span>,
    count: usize,
    divisor: usize,
    dtype: Type,
    out_dtype: Type,
    op: Op,
    /// Whether a sum of integers is cut to its type before it is divided.
    wraps: bool,
    /// The operator that takes the place of `op`, if there is one.
    bitwise: Option<fn(u8, u8) -> u8>,
    /// Whether each value is followed by its index.
    is_indexed: bool,
}

/// An entry of `order`.
struct Step {
    rank: usize,
    pushes: bool,
    joins: usize,
}

pub(crate) fn prepare(state: &State, device: usize, parameters: Argument) -> Outcome<Work> {
    let [out, parts, stride, count, dtype, op, ranks, order, own, own_rank, divisor, out_dtype] =
        parameters.get::<[Argument; 12]>()?;
    let (stride, count): (usize, usize) = (stride.get()?, count.get()?);
    let small = |it: Argument| it.get::<u32>().map(|it| it as usize);
    let (is_indexed, is_same) =
        (small(dtype)? >= Type::ALL.len(), small(dtype)? == small(out_dtype)?);
    let type_of = |it| {
        let mut types = Type::ALL.into_iter().chain(INDEXED);
        types.nth(small(it)?).ok_or(ApiError(VALUE, "unknown type"))
    };
    let (dtype, out_dtype) = (type_of(dtype)?, type_of(out_dtype)?);
    // After NCCL's five operators comes an average whose sum of integers wraps.
    let wraps = small(op)? == Op::ALL.len();
    let bitwise = small(op)?.checked_sub(Op::ALL.len() + 1).and_then(|it| BITWISE.get(it).copied());
    let op = if wraps { Some(&Op::Avg) } else { Op::ALL.get(small(op)?) };
    let op = op.copied().or(bitwise.map(|_| Op::Sum)).ok_or(ApiError(VALUE, "unknown operator"))?;
    let (ranks, own_rank, divisor) = (small(ranks)?, small(own_rank)?, small(divisor)?);
    require((1..=1 << 16).contains(&ranks), VALUE, "the number of ranks is out of range")?;
    require(count < 1 << 40 && stride < 1 << 40, VALUE, "the count or the stride is absurd")?;
    require(stride.is_multiple_of(ALIGN), VALUE, "the stride is misaligned")?;
    let is_narrow = |it| matches!(it, Type::E4M3 | Type::E5M2 | Type::F16 | Type::Bf16);
    let can_convert = !matches!(op, Op::Max | Op::Min)
        && matches!((dtype, out_dtype), (it, Type::F32) | (Type::F32, it) if is_narrow(it));
    require(is_same || can_convert, VALUE, "the types cannot be converted")?;
    let is_float = is_narrow(dtype) || matches!(dtype, Type::F32 | Type::F64);
    let suits =
        if is_indexed { matches!(op, Op::Max | Op::Min) } else { bitwise.is_none() || !is_float };
    require(suits, VALUE, "the operator does not suit the type")?;
    let can_divide = if is_float { divisor > 0 } else { divisor == ranks };
    require(op != Op::Avg || can_divide, VALUE, "the divisor is wrong")?;
    if count == 0 {
        return Ok(Arc::new(|| ()));
    }
    let (out, parts, order): (usize, usize, usize) = (out.get()?, parts.get()?, order.get()?);
    let own: usize = own.get()?;
    let [size, out_size] = [dtype, out_dtype].map(|it| it.size() << usize::from(is_indexed));
    let (len, out_len) = (count * size, count * out_size);
    let part = |rank| {
        let start = if rank == own_rank { own } else { parts.wrapping_add(rank * stride) };
        let is_in_place = rank == own_rank && start == out && dtype == out_dtype;
        let is_apart = start.wrapping_add(len) <= out || out.wrapping_add(out_len) <= start;
        require(is_in_place || is_apart, VALUE, "the output overlaps a part")?;
        state.mapped_span(device, start, len.next_multiple_of(ALIGN), ALIGN)
    };
    let job = Job {
        out: state.mapped_span(device, out, out_len, out_size)?,
        parts: (0..ranks).map(part).collect::<Outcome<_>>()?,
        order: (order != 0).then(|| state.mapped_span(device, order, 4 * ranks, 4)).transpose()?,
        count,
        divisor,
        dtype,
        out_dtype,
        op,
        wraps: wraps && !is_float,
        bitwise,
        is_indexed,
    };
    Ok(Arc::new(move || _ = job.steps().and_then(|steps| job.run(&steps))))
}

pub(crate) fn fill(state: &State, device: usize, parameters: Argument) -> Outcome<Work> {
    let [out, vectors, low, high] = parameters.get::<[Argument; 4]>()?;
    let (out, vectors): (usize, usize) = (out.get()?, vectors.get()?);
    let vector: [[u8; 8]; 2] = [low.get()?, high.get()?];
    if vectors == 0 {
        return Ok(Arc::new(|| ()));
    }
    let out = state.mapped_span(device, out, vectors.saturating_mul(ALIGN), ALIGN)?;
    Ok(Arc::new(move || {
        // SAFETY: the stream has reached the work that owns the span.
        if let Some(bytes) = unsafe { out.bytes() } {
            bytes.chunks_exact_mut(ALIGN).for_each(|to| to.copy_from_slice(vector.as_flattened()));
        }
    }))
}

impl Job {
    fn run(&self, steps: &[Step]) -> Option<()> {
        fn same<E: Element>(job: &Job, steps: &[Step]) -> Option<()> {
            reduce::<E, E>(job, steps)
        }
        if let Some(operator) = self.bitwise {
            return self.combine_bytes(self.dtype.size(), |result, next| {
                result.iter_mut().zip(next).for_each(|(a, &b)| *a = operator(*a, b));
            });
        }
        if self.is_indexed {
            return for_type!(self.dtype, reduce_indexed(self));
        }
        match (self.dtype, self.out_dtype) {
            (Type::F16, Type::F32) => reduce::<F16, f32>(self, steps),
            (Type::Bf16, Type::F32) => reduce::<Bf16, f32>(self, steps),
            (Type::E4M3, Type::F32) => reduce::<E4M3, f32>(self, steps),
            (Type::E5M2, Type::F32) => reduce::<E5M2, f32>(self, steps),
            (Type::F32, Type::E4M3) => reduce::<f32, E4M3>(self, steps),
            (Type::F32, Type::E5M2) => reduce::<f32, E5M2>(self, steps),
            (Type::F32, Type::F16) => reduce::<f32, F16>(self, steps),
            (Type::F32, Type::Bf16) => reduce::<f32, Bf16>(self, steps),
            (dtype, _) => for_type!(dtype, same(self, steps)),
        }
    }

    /// Reduces elements of `size` bytes in rank order. `combine` is given the result so far and the
    /// next part.
    fn combine_bytes(&self, size: usize, combine: impl Fn(&mut [u8], &[u8])) -> Option<()> {
        let part = |span: &Span| {
            // SAFETY: each span has `count` elements, and the output is not borrowed meanwhile.
            Some(unsafe { std::slice::from_raw_parts(span.pointer()?, self.count * size) })
        };
        let mut result = part(self.parts.first()?)?.to_vec();
        for span in &self.parts[1..] {
            combine(&mut result, part(span)?);
        }
        // SAFETY: the stream has reached the work that owns the span, and no part is borrowed.
        unsafe { self.out.bytes() }?.copy_from_slice(&result);
        Some(())
    }

    /// `order` is read only now, as on a device, since an earlier copy on the stream may write it.
    fn steps(&self) -> Option<Vec<Step>> {
        let Some(order) = &self.order else {
            let step = |rank| Step { rank, pushes: rank == 0, joins: 0 };
            return Some((0..self.parts.len()).map(step).collect());
        };
        let ranks = self.parts.len();
        let (mut steps, mut is_seen, mut depth) = (Vec::new(), vec![false; ranks], 0);
        for index in 0..ranks {
            // SAFETY: the span has an aligned entry for each rank.
            let entry = unsafe { order.pointer()?.cast::<u32>().add(index).read() } as usize;
            let (rank, pushes, joins) = (entry & 0xffff, entry >> 16 & 1 == 1, entry >> 17);
            let pushes = pushes || index == 0;
            depth += usize::from(pushes);
            let is_new = is_seen.get_mut(rank).is_some_and(|it| !std::mem::replace(it, true));
            if !is_new || joins >= depth || index + 1 == ranks && depth - joins != 1 {
                crash("`order` does not join each rank once into one result");
                return None;
            }
            depth -= joins;
            steps.push(Step { rank, pushes, joins });
        }
        Some(steps)
    }
}

fn reduce_indexed<E: Element>(job: &Job) -> Option<()> {
    let size = size_of::<E>();
    // Equal values have equal bits in this form, and so have all NaNs.
    let bits = |value: E::Wide| {
        let mut bytes = [0; 8];
        E::store(&mut bytes[..size], value);
        bytes
    };
    let index = |pair: &[u8]| if size == 4 { i32::load(&pair[4..]) } else { i64::load(&pair[8..]) };
    job.combine_bytes(2 * size, |result, next| {
        for (best, next) in result.chunks_exact_mut(2 * size).zip(next.chunks_exact(2 * size)) {
            let (ours, theirs) = (E::load(&best[..size]), E::load(&next[..size]));
            let winner = bits(ours.combine(theirs, job.op));
            if bits(theirs) == winner && (bits(ours) != winner || index(next) < index(best)) {
                best.copy_from_slice(next);
            }
        }
    })?;
    // SAFETY: the stream has reached the work that owns the span.
    for pair in unsafe { job.out.bytes() }?.chunks_exact_mut(2 * size) {
        let value = E::load(&pair[..size]);
        E::store(&mut pair[..size], value);
    }
    Some(())
}

fn reduce<E: Element, Out: Element<Wide = E::Wide>>(job: &Job, steps: &[Step]) -> Option<()> {
    for first in (0..job.count).step_by(BATCH_LEN) {
        let (count, mut stack) = (BATCH_LEN.min(job.count - first), Vec::<Vec<E::Wide>>::new());
        for step in steps {
            let (start, size) = (job.parts[step.rank].pointer()?, size_of::<E>());
            // SAFETY: the span has `job.count` elements, and the output is not borrowed meanwhile.
            let part = unsafe { std::slice::from_raw_parts(start.add(first * size), count * size) };
            stack.push(part.chunks_exact(size).map(E::load).collect());
            for _ in 0..step.joins + usize::from(!step.pushes) {
                let upper = stack.pop()?;
                for (lower, upper) in stack.last_mut()?.iter_mut().zip(upper) {
                    *lower = lower.combine(upper, job.op);
                }
            }
        }
        // SAFETY: the stream has reached the work that owns the span, and no part is borrowed.
        let out = unsafe { job.out.bytes() }?.chunks_exact_mut(size_of::<Out>());
        for (to, value) in out.skip(first).zip(stack.pop()?) {
            let value = if job.wraps { E::narrow(value).widen() } else { value };
            Out::store(to, if job.op == Op::Avg { value.divide(job.divisor) } else { value });
        }
    }
    Some(())
}
