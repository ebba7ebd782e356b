//! The kernel `iccl_scale`, written from the contract in `crates/device/kernels/scale.cu`.

use std::sync::Arc;

use crate::argument::Argument;
use crate::error::{ApiError, Outcome, VALUE, require};
use crate::memory::Span;
use crate::number::{Bf16, E4M3, E5M2, Element, F16, Op, Type, Wide, for_type};
use crate::queue::Work;
use crate::state::State;

struct Job {
    out: Span,
    input: Span,
    dtype: Type,
    value: [u8; 8],
    /// Where the scale is, if it is not `value`.
    scale: Option<Span>,
    scale_dtype: Type,
}

pub(crate) fn prepare(state: &State, device: usize, parameters: Argument) -> Outcome<Work> {
    let [out, input, count, dtype, value, scale, scale_dtype] =
        parameters.get::<[Argument; 7]>()?;
    let type_of = |it: Argument| {
        Type::ALL.get(it.get::<u32>()? as usize).copied().ok_or(ApiError(VALUE, "unknown type"))
    };
    let (dtype, scale_dtype) = (type_of(dtype)?, type_of(scale_dtype)?);
    let is_narrow = matches!(dtype, Type::E4M3 | Type::E5M2 | Type::F16 | Type::Bf16);
    let out_dtype = if is_narrow { Type::F32 } else { dtype };
    require([dtype, out_dtype].contains(&scale_dtype), VALUE, "the scale has a wrong type")?;
    let [out, input, count, scale]: [usize; 4] =
        [out.get()?, input.get()?, count.get()?, scale.get()?];
    require(count < 1 << 40, VALUE, "the count is absurd")?;
    if count == 0 {
        return Ok(Arc::new(|| ()));
    }
    let out_len = count * out_dtype.size();
    let source = |start: usize, count: usize, dtype: Type| {
        let len = count * dtype.size();
        let is_apart = start.wrapping_add(len) <= out || out.wrapping_add(out_len) <= start;
        require(is_apart, VALUE, "the output overlaps an input")?;
        state.mapped_span(device, start, len, dtype.size())
    };
    let job = Job {
        out: state.mapped_span(device, out, out_len, out_dtype.size())?,
        input: source(input, count, dtype)?,
        dtype,
        value: value.get()?,
        scale: (scale != 0).then(|| source(scale, 1, scale_dtype)).transpose()?,
        scale_dtype,
    };
    Ok(Arc::new(move || _ = job.run()))
}

impl Job {
    fn run(&self) -> Option<()> {
        fn same<E: Element>(job: &Job) -> Option<()> {
            multiply::<E, E>(job)
        }
        match self.dtype {
            Type::E4M3 => multiply::<E4M3, f32>(self),
            Type::E5M2 => multiply::<E5M2, f32>(self),
            Type::F16 => multiply::<F16, f32>(self),
            Type::Bf16 => multiply::<Bf16, f32>(self),
            dtype => for_type!(dtype, same(self)),
        }
    }
}

/// The scale is read only now, as on a device.
fn multiply<E: Element, Out: Element<Wide = E::Wide>>(job: &Job) -> Option<()> {
    let size = job.scale_dtype.size();
    let mut value = job.value;
    if let Some(scale) = &job.scale {
        // SAFETY: the span has one element, for which `value` has room.
        unsafe { scale.pointer()?.copy_to_nonoverlapping(value.as_mut_ptr(), size) };
    }
    let load = if job.scale_dtype == job.dtype { E::load } else { Out::load };
    let scale = load(&value[..size]);
    // SAFETY: the stream has reached the work that owns the span, which overlaps no input.
    let out = unsafe { job.out.bytes() }?.chunks_exact_mut(size_of::<Out>());
    // SAFETY: the span has as many elements as the output.
    let input =
        unsafe { std::slice::from_raw_parts(job.input.pointer()?, out.len() * size_of::<E>()) };
    for (to, from) in out.zip(input.chunks_exact(size_of::<E>())) {
        Out::store(to, E::load(from).combine(scale, Op::Prod));
    }
    Some(())
}
