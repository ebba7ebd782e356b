//! The kernel `iccl_fold`, written from the contract in `crates/device/kernels/reduce.cu`.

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
    let type_of = |it| Type::ALL.get(small(it)?).copied().ok_or(ApiError(VALUE, "unknown type"));
    let (dtype, out_dtype) = (type_of(dtype)?, type_of(out_dtype)?);
    // The kernel has one more operator than NCCL's five: an average whose sum of integers wraps.
    let wraps = small(op)? == Op::ALL.len();
    let op = if wraps { Some(&Op::Avg) } else { Op::ALL.get(small(op)?) };
    let op = *op.ok_or(ApiError(VALUE, "unknown operator"))?;
    let (ranks, own_rank, divisor) = (small(ranks)?, small(own_rank)?, small(divisor)?);
    require((1..=1 << 16).contains(&ranks), VALUE, "the number of ranks is out of range")?;
    require(count < 1 << 40 && stride < 1 << 40, VALUE, "the count or the stride is absurd")?;
    require(stride.is_multiple_of(ALIGN), VALUE, "the stride is misaligned")?;
    let is_narrow = |it| matches!(it, Type::E4M3 | Type::E5M2 | Type::F16 | Type::Bf16);
    let can_convert = !matches!(op, Op::Max | Op::Min)
        && matches!((dtype, out_dtype), (it, Type::F32) | (Type::F32, it) if is_narrow(it));
    require(dtype == out_dtype || can_convert, VALUE, "the types cannot be converted")?;
    let is_float = is_narrow(dtype) || matches!(dtype, Type::F32 | Type::F64);
    let can_divide = if is_float { divisor > 0 } else { divisor == ranks };
    require(op != Op::Avg || can_divide, VALUE, "the divisor is wrong")?;
    if count == 0 {
        return Ok(Arc::new(|| ()));
    }
    let (out, parts, order): (usize, usize, usize) = (out.get()?, parts.get()?, order.get()?);
    let own: usize = own.get()?;
    let (len, out_len) = (count * dtype.size(), count * out_dtype.size());
    let part = |rank| {
        let start = if rank == own_rank { own } else { parts.wrapping_add(rank * stride) };
        let is_in_place = rank == own_rank && start == out && dtype == out_dtype;
        let is_apart = start.wrapping_add(len) <= out || out.wrapping_add(out_len) <= start;
        require(is_in_place || is_apart, VALUE, "the output overlaps a part")?;
        state.mapped_span(device, start, len.next_multiple_of(ALIGN), ALIGN)
    };
    let job = Job {
        out: state.mapped_span(device, out, out_len, out_dtype.size())?,
        parts: (0..ranks).map(part).collect::<Outcome<_>>()?,
        order: (order != 0).then(|| state.mapped_span(device, order, 4 * ranks, 4)).transpose()?,
        count,
        divisor,
        dtype,
        out_dtype,
        op,
        wraps: wraps && !is_float,
    };
    Ok(Arc::new(move || _ = job.steps().and_then(|steps| job.run(&steps))))
}

impl Job {
    fn run(&self, steps: &[Step]) -> Option<()> {
        fn same<E: Element>(job: &Job, steps: &[Step]) -> Option<()> {
            reduce::<E, E>(job, steps)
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
