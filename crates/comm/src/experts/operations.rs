//! The operations of an expert group's steps: their checks, their optional arguments and their
//! work.

use iccl_core::DataType::{F32, I32, I64};
use iccl_core::{DataType, ErrorDetail, Result};
use iccl_moe::{ExpertCounts, IntArray};

use super::scratch::Staged;
use super::step::Slot;
use super::step::sealed::{Bound, Operation};
use super::{Plan, Step};
use crate::local_exec::Argument;
use crate::{Buffer, BufferMut};

/// The operation of the [`Step`] that [`prepare`](super::ExpertGroup::prepare) creates.
#[derive(Debug)]
pub struct Prepare<'a> {
    pub(super) group: u64,
    pub(super) plan: &'a mut Plan,
    /// How many prepares the group has run.
    pub(super) prepares: &'a mut u64,
    pub(super) tokens: usize,
    /// The integer size in bytes of the input, and of each of the three outputs.
    pub(super) widths: [usize; 4],
}

impl<'a> Step<'a, Prepare<'a>> {
    /// Also stores in `counts` how often each of this rank's experts was selected, as `i32` or
    /// `i64`.
    pub fn unpadded<I>(mut self, counts: &'a mut (impl BufferMut<I> + ?Sized)) -> Self {
        let counts =
            integers(Argument::output("counts", counts, self.operation.plan.shape.local_experts));
        self.operation.widths[2] = counts.dtype().size();
        self.with(Slot::SecondOutput, counts)
    }

    /// Also stores in `total`, as one `i32` or `i64`, the number of rows that were routed to this
    /// rank, including padding. If that exceeds the capacity, some rows were dropped.
    pub fn total<I>(mut self, total: &'a mut (impl BufferMut<I> + ?Sized)) -> Self {
        let total = integers(Argument::output("total", total, 1));
        self.operation.widths[3] = total.dtype().size();
        self.with(Slot::ThirdOutput, total)
    }
}

/// Requires `argument` to hold `i32` or `i64`.
pub(super) fn integers(argument: Argument<'_>) -> Argument<'_> {
    if argument.dtype() == I64 { argument } else { argument.of(I32) }
}

impl Operation for Prepare<'_> {
    fn check(&self) -> Result<()> {
        let (tokens, max) = (self.tokens, self.plan.shape.tokens);
        if tokens > max {
            return Err(ErrorDetail::argument(
                "tokens",
                format!("is {tokens}, but the group takes at most {max}"),
            ));
        }
        self.plan.check_owner(self.group)
    }

    fn plan(&self) -> Option<u64> {
        Some(*self.prepares)
    }

    unsafe fn run(&mut self, bound: &Bound<'_>) -> Result<()> {
        self.plan.number = *self.prepares;
        *self.prepares += 1;
        let slots = [Slot::Input, Slot::Output, Slot::SecondOutput, Slot::ThirdOutput];
        let [topk_idx, padded, unpadded, total] = std::array::from_fn(|it| IntArray {
            first: bound.at(slots[it]),
            width: self.widths[it],
        });
        // SAFETY: `check` bounded `tokens`, and the executor checked that each array has the length
        // that `ExpertGroup::prepare` derived from this plan.
        unsafe {
            self.plan.prepare(
                bound.context,
                topk_idx,
                self.tokens,
                ExpertCounts { padded, unpadded, total },
            )
        }
    }
}

impl Plan {
    pub(super) fn per_token(&self, count: usize) -> usize {
        self.tokens.unwrap_or(0).saturating_mul(count)
    }

    pub(super) fn per_row(&self, count: usize) -> usize {
        self.rows().saturating_mul(count)
    }

    fn check_owner(&self, group: u64) -> Result<()> {
        if self.group == group {
            Ok(())
        } else {
            Err(ErrorDetail::argument("plan", "belongs to another group"))
        }
    }
}

/// The rows that a step moves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Payload<'a> {
    group: u64,
    plan: &'a Plan,
    name: &'static str,
    dtype: DataType,
}

impl<'a> Payload<'a> {
    pub(super) fn of(group: u64, plan: &'a Plan, input: &Argument<'_>) -> Self {
        Self { group, plan, name: input.name, dtype: input.dtype() }
    }

    fn row_bytes(&self) -> usize {
        self.plan.config.hidden * self.dtype.size()
    }

    fn check(&self) -> Result<()> {
        let (Self { plan, name, dtype, .. }, widest) = (*self, self.plan.config.widest);
        plan.check_owner(self.group)?;
        if plan.tokens.is_none() {
            return Err(ErrorDetail::argument("plan", "has not been prepared"));
        }
        if dtype.size() > widest.size() {
            return Err(ErrorDetail::argument(
                name,
                format!("holds {dtype}, which is wider than the group's {widest}"),
            ));
        }
        Ok(())
    }
}

/// Marks a [`Spread`] as a [`dispatch`](super::ExpertGroup::dispatch), as opposed to the backward
/// pass of a combine.
#[derive(Debug, Default)]
pub struct Dispatch(());

/// The operation of a [`Step`] that copies tokens to their experts' rows.
#[doc(alias = "scatter")]
#[derive(Debug)]
pub struct Spread<'a, K> {
    pub(super) payload: Payload<'a>,
    pub(super) has_weights: bool,
    pub(super) scale_bytes: usize,
    pub(super) _kind: K,
}

impl<'a> Step<'a, Spread<'a, Dispatch>> {
    /// Also sends each selection's entry of `topk_weights`, a `[tokens, top_k]` array of `f32`, to
    /// its row's entry of `recv_weights`. Padding gets zeros. The weights are only transferred, not
    /// applied.
    pub fn weights<W, V>(
        mut self,
        topk_weights: &'a (impl Buffer<W> + ?Sized),
        recv_weights: &'a mut (impl BufferMut<V> + ?Sized),
    ) -> Self {
        let plan = self.operation.payload.plan;
        self.operation.has_weights = true;
        self.with(
            Slot::SecondInput,
            Argument::input("topk_weights", topk_weights, plan.per_token(plan.shape.top_k)).of(F32),
        )
        .with(
            Slot::SecondOutput,
            Argument::output("recv_weights", recv_weights, plan.per_row(1)).of(F32),
        )
    }
}

impl<'a, K> Step<'a, Spread<'a, K>> {
    /// Also transfers a second row of `count` elements for each token, such as an fp8 token's
    /// scales.
    pub fn scales<S>(
        mut self,
        scales: &'a (impl Buffer<S> + ?Sized),
        count: usize,
        recv_scales: &'a mut (impl BufferMut<S> + ?Sized),
    ) -> Self {
        let plan = self.operation.payload.plan;
        let scales = Argument::input("scales", scales, plan.per_token(count));
        let received =
            Argument::output("recv_scales", recv_scales, plan.per_row(count)).of(scales.dtype());
        self.operation.scale_bytes = count.saturating_mul(scales.dtype().size());
        self.with(Slot::ThirdInput, scales).with(Slot::ThirdOutput, received)
    }
}

impl<K> Operation for Spread<'_, K> {
    fn check(&self) -> Result<()> {
        let (bytes, max) =
            (self.scale_bytes, self.payload.plan.config.row_bytes().max(size_of::<f32>()));
        if bytes > max {
            return Err(ErrorDetail::argument(
                "scales",
                format!("has {bytes} bytes for a token, but the group takes at most {max}"),
            ));
        }
        self.payload.check()
    }

    fn plan(&self) -> Option<u64> {
        Some(self.payload.plan.number)
    }

    unsafe fn run(&mut self, bound: &Bound<'_>) -> Result<()> {
        let (plan, context) = (self.payload.plan, bound.context);
        // SAFETY: `check` found the plan prepared and no row wider than the group's. The executor
        // checked each input against the plan's tokens, and each output against its rows.
        unsafe {
            plan.spread(
                &context.carrying(self.payload.dtype),
                bound.at(Slot::Input),
                self.payload.row_bytes(),
                bound.at(Slot::Output),
            )?;
            if self.has_weights {
                plan.spread_weights(
                    context,
                    bound.at(Slot::SecondInput),
                    bound.at(Slot::SecondOutput),
                )?;
            }
            if self.scale_bytes > 0 {
                plan.spread(
                    context,
                    bound.at(Slot::ThirdInput),
                    self.scale_bytes,
                    bound.at(Slot::ThirdOutput),
                )?;
            }
        }
        Ok(())
    }
}

/// Marks a [`Combine`] as a [`dispatch_bwd`](super::ExpertGroup::dispatch_bwd), as opposed to a
/// forward combine.
#[derive(Debug, Default)]
pub struct DispatchBackward(());

/// The operation of a [`Step`] that sums the experts' rows for each token.
#[derive(Debug)]
pub struct Combine<'a, K> {
    pub(super) payload: Payload<'a>,
    pub(super) returns_weights: bool,
    pub(super) _kind: K,
}

impl<'a> Step<'a, Combine<'a, ()>> {
    /// Multiplies each row by its selection's entry of `topk_weights`, `[tokens, top_k]` of `f32`.
    pub fn weights<W>(self, topk_weights: &'a (impl Buffer<W> + ?Sized)) -> Self {
        let plan = self.operation.payload.plan;
        self.with(
            Slot::SecondInput,
            Argument::input("topk_weights", topk_weights, plan.per_token(plan.shape.top_k)).of(F32),
        )
    }
}

impl<'a> Step<'a, Combine<'a, DispatchBackward>> {
    /// Also sends each row's entry of `grad_recv_weights` back to its selection's entry of
    /// `grad_topk_weights`. A selection without a row gets 0.
    pub fn weights<W, V>(
        mut self,
        grad_recv_weights: &'a (impl Buffer<W> + ?Sized),
        grad_topk_weights: &'a mut (impl BufferMut<V> + ?Sized),
    ) -> Self {
        let plan = self.operation.payload.plan;
        self.operation.returns_weights = true;
        self.with(
            Slot::ThirdInput,
            Argument::input("grad_recv_weights", grad_recv_weights, plan.per_row(1)).of(F32),
        )
        .with(
            Slot::SecondOutput,
            Argument::output(
                "grad_topk_weights",
                grad_topk_weights,
                plan.per_token(plan.shape.top_k),
            )
            .of(F32),
        )
    }
}

impl<K> Operation for Combine<'_, K> {
    fn check(&self) -> Result<()> {
        let Payload { name, dtype, .. } = self.payload;
        if !dtype.is_float() || dtype.is_fp8() {
            return Err(ErrorDetail::argument(
                name,
                format!("holds {dtype}, but must hold f16, bf16, f32 or f64"),
            ));
        }
        self.payload.check()
    }

    fn plan(&self) -> Option<u64> {
        Some(self.payload.plan.number)
    }

    unsafe fn run(&mut self, bound: &Bound<'_>) -> Result<()> {
        let (Payload { plan, dtype, .. }, context) = (self.payload, bound.context);
        let (top_k, hidden, row_bytes) =
            (plan.shape.top_k, plan.config.hidden, self.payload.row_bytes());
        let (staging, weight_bytes) = (&plan.buffers.staging, top_k * size_of::<f32>());
        let per_row = |slot, bytes| Staged::input(bound.at::<u8>(slot), plan.used_rows() * bytes);
        let buffers = [
            per_row(Slot::Input, row_bytes),
            Staged::input(bound.at::<u8>(Slot::SecondInput), plan.per_token(weight_bytes)),
            Staged::output(bound.at::<u8>(Slot::Output), plan.per_token(row_bytes)),
        ];
        // SAFETY: `check` found the plan prepared and no row wider than the group's. The executor
        // checked each buffer against the plan's rows or tokens, and a round's tokens are among
        // those.
        unsafe {
            context.stage(staging, buffers, |[staged, weights, output]| {
                let (typed, input) = (&context.carrying(dtype), bound.at(Slot::Input));
                plan.collect(typed, input, staged, row_bytes, |tokens, rows, index| {
                    let skipped = if weights.is_null() { 0 } else { tokens.start * weight_bytes };
                    let weights = weights.wrapping_add(skipped).cast();
                    let out = output.wrapping_add(tokens.start * row_bytes);
                    context.target.sum(
                        rows,
                        index,
                        weights,
                        tokens.len(),
                        top_k,
                        hidden,
                        dtype,
                        out,
                    )
                })
            })?;
            if !self.returns_weights {
                return Ok(());
            }
            let (input, width) = (bound.at(Slot::ThirdInput), size_of::<f32>());
            let buffers = [
                per_row(Slot::ThirdInput, width),
                Staged::output(bound.at::<u8>(Slot::SecondOutput), plan.per_token(weight_bytes)),
            ];
            context.stage(staging, buffers, |[staged, output]| {
                plan.collect(context, input, staged, width, |tokens, rows, index| {
                    let out = output.wrapping_add(tokens.start * weight_bytes);
                    context.target.gather(rows, index, tokens.len() * top_k, width, out)
                })
            })
        }
    }
}
